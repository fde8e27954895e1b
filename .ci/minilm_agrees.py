"""Compare MiniLM's forward values with ONNX Runtime's. Needs NumPy and ONNX Runtime.

minilm_agrees.py BACKFLOW MODEL.onnx
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

TOLERANCE = 1e-4
OUTPUT = "last_hidden_state"
VOCABULARY_SIZE = 30522
BATCHES = ([9], [12, 5, 2], [64, 37])  # The lengths of the sentences.


def random_batch(lengths: list[int]) -> dict[str, Any]:
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    random = np.random.default_rng(lengths)
    return {
        "input_ids": random.integers(1, VOCABULARY_SIZE, mask.shape) * mask,
        "attention_mask": mask,
        "token_type_ids": random.integers(0, 2, mask.shape),
    }


def run_backflow(binary: str, model: str, inputs: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        given, results = Path(folder, "in.npz"), Path(folder, "out.npz")
        np.savez(given, **inputs)
        command = [binary, "run", model, "--inputs", str(given), "--fetch", OUTPUT, "--out", str(results)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        with np.load(results) as arrays:
            return arrays[OUTPUT]


def main(binary: str, model: str) -> int:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    agrees = True
    for lengths in BATCHES:
        inputs = random_batch(lengths)
        [expected] = session.run([OUTPUT], inputs)
        actual = run_backflow(binary, model, inputs)
        error = np.abs(actual - expected).max() if actual.shape == expected.shape else np.inf
        print(f"sentences of {lengths} tokens: the largest difference is {error:.1e}")
        agrees &= bool(error <= TOLERANCE)
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
