#!/usr/bin/env python3
"""Holds exported files to onnx.checker and ONNX Runtime.

    exports_run.py build/release

The export tests write one file for each of their nets, with feeds of other sizes, branches and trip counts than the
file was made from, and the interpreter's results. One more file comes from the command line, and is held to `run`.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import onnx

Arrays = dict[str, np.ndarray]

NET = """
op { type: "ConstantFill" output: "i" arg { name: "shape" } arg { name: "value" f: 0 } }
op { type: "While" input: "go"
  arg { name: "cond_net" n { op { type: "LT" input: "i" input: "trips" output: "go" } } }
  arg { name: "loop_net" n {
    op { type: "If" input: "turn"
      arg { name: "then_net" n { op { type: "MatMul" input: "h" input: "w" output: "h" } } } }
    op { type: "Sin" input: "h" output: "h" }
    op { type: "Add" input: "i" input: "step" output: "i" } } } }
"""


def open_checked(path: Path) -> onnxruntime.InferenceSession:
    onnx.checker.check_model(str(path), full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def compare(session: onnxruntime.InferenceSession, feed: Arrays, expected: list[np.ndarray]) -> None:
    names = [port.name for port in (*session.get_inputs(), *session.get_overridable_initializers())]
    results = session.run(None, {name: feed[name] for name in names if name in feed})
    for port, result, wanted in zip(session.get_outputs(), results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=2e-3, atol=2e-3, err_msg=port.name, strict=True)


def check_kept_file(path: Path) -> None:
    session = open_checked(path)
    for archive in sorted(path.parent.glob(f"{path.stem}.*.npz")):
        with np.load(archive) as arrays:
            feed = {name.removeprefix("in/"): arrays[name] for name in arrays.files if name.startswith("in/")}
            compare(session, feed, [arrays[f"out/{i}"] for i in range(len(arrays.files) - len(feed))])


def check_command_line(binary: Path, folder: Path) -> None:
    (folder / "net.pbtxt").write_text(NET)
    random = np.random.default_rng(0)

    def call(command: str, out: str, rows: int, width: int, trips: int, turn: bool) -> Arrays:
        feed = {
            "h": random.uniform(-1, 1, (rows, width)).astype(np.float32),
            "w": random.uniform(-0.3, 0.3, (width, width)).astype(np.float32),
            "trips": np.array(trips, np.float32),
            "step": np.array(1, np.float32),
            "turn": np.array(turn),
        }
        np.savez(folder / "in.npz", allow_pickle=False, **feed)
        flags = ["--inputs", "in.npz", "--loss", "h", "--wrt", "h", "--wrt", "w", "--fetch", "h", "--out", out]
        subprocess.run([binary, command, "net.pbtxt", *flags], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return feed

    call("grad", "net.onnx", 1, 1, 1, True)
    session = open_checked(folder / "net.onnx")
    for setting in [(3, 4, 3, True), (2, 5, 0, True), (1, 2, 300, False)]:
        feed = call("run", "out.npz", *setting)
        with np.load(folder / "out.npz") as arrays:
            compare(session, feed, [arrays[name] for name in ("h", "grad/h", "grad/w")])


def main(build: Path) -> int:
    failures = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = os.environ | {"BACKFLOW_KEEP_EXPORTS": name}
        subprocess.run([build / "tests/export_test", "--gtest_brief=1"], env=environment, check=True)
        files = sorted(folder.glob("*.onnx"))
        for path in files:
            try:
                check_kept_file(path)
            except Exception as error:  # noqa: BLE001 - ONNX Runtime's errors have no other common base.
                print(f"FAIL {path.name}: {' '.join(str(error).split())[:400]}", flush=True)
                failures += 1
        check_command_line(build / "backflow", folder)
    print(f"exports: {len(files) - failures} passed, {failures} failed")
    return 0 if files and failures == 0 else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
