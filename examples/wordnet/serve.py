"""Runs a tuned classifier in ONNX Runtime on the test rows of prepare.py, and prints its loss and accuracy as JSON.

Usage: serve.py MODEL.onnx
"""

import json
import sys

import numpy as np
import onnxruntime

BATCH = 64


def main(model: str) -> None:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    ids, labels = np.load("test/ids.npy"), np.load("test/label.npy")
    batches = [session.run(["logits"], {"input_ids": ids[row : row + BATCH]})[0] for row in range(0, len(ids), BATCH)]
    logits = np.concatenate(batches).astype(np.float64)
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]
    print(json.dumps({"loss": losses.mean(), "accuracy": (logits.argmax(axis=1) == labels).mean()}))


if __name__ == "__main__":
    main(sys.argv[1])
