"""Holds the files that docs/fine-tuning.md leaves in a folder against ONNX Runtime.

Usage: fine_tuning.py FOLDER
"""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import numpy.typing as npt
import onnxruntime

TOLERANCE = 1e-4


def open_model(path: Path) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])


def interface(model: onnxruntime.InferenceSession) -> list[tuple[str, str, list[object]]]:
    return [(port.name, port.type, port.shape) for port in (*model.get_inputs(), *model.get_outputs())]


def logits_of(model: onnxruntime.InferenceSession, table: Path) -> npt.NDArray[np.float32]:
    """Prepares the rows as the model's metadata says, and runs them one at a time."""
    encoding = json.loads(model.get_modelmeta().custom_metadata_map["backflow/encodings"])["blobs"]["x"]
    with table.open(newline="", encoding="utf-8") as file:
        rows = np.array([[float(row[name]) for name in encoding["columns"]] for row in csv.DictReader(file)])
    features = ((rows - encoding["mean"]) / encoding["deviation"]).astype(np.float32)
    return np.concatenate([model.run(["logits"], {"x": row[np.newaxis]})[0] for row in features])


def hold_transformer(folder: Path) -> None:
    before, after, served = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("before", "after", "served")
    )
    if after["test"]["loss"] >= before["test"]["loss"]:
        sys.exit(f"tuning did not lower the held-out loss: from {before['test']} to {after['test']}")
    one_row = 1 / len(np.load(folder / "test/label.npy"))  # Rounding may break a near tie the other way.
    np.testing.assert_allclose(served["loss"], after["test"]["loss"], rtol=TOLERANCE)
    np.testing.assert_allclose(served["accuracy"], after["test"]["accuracy"], rtol=TOLERANCE, atol=one_row)
    print(f"ONNX Runtime reproduces the tuned transformer's figures, {served}")


def hold_loop(folder: Path) -> None:
    before, after = open_model(folder / "pretrained.onnx"), open_model(folder / "tuned.onnx")
    if interface(before) != interface(after):
        sys.exit(f"the inputs and outputs changed from {interface(before)} to {interface(after)}")
    expected = np.load(folder / "logits.npz")["logits"]
    np.testing.assert_allclose(logits_of(after, folder / "2015.csv"), expected, rtol=TOLERANCE, atol=TOLERANCE)
    if np.allclose(logits_of(before, folder / "2015.csv"), expected, rtol=TOLERANCE, atol=TOLERANCE):
        sys.exit("fine-tuning did not change the logits")
    print(f"ONNX Runtime reproduces the new logits of {len(expected)} rows")


def main(folder: Path) -> None:
    onnxruntime.set_default_logger_severity(3)  # Errors only.
    hold_loop(folder)
    if (folder / "classifier.onnx").exists():  # It needs the download.
        hold_transformer(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
