"""Time ResNet-50 and MiniLM, forward only and at batch 1, beside ONNX Runtime. Needs NumPy, ONNX and ONNX Runtime.

forward_speed.py BACKFLOW MINILM.onnx [FOLDER]

Backflow runs ResNet-50 from its NetDef, and ONNX Runtime from a translation with constant weights, which it may fold.
The inputs are left in FOLDER, if given.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from minilm_agrees import OUTPUT, random_batch

import onnx
from onnx import helper, numpy_helper

RESNET = Path(__file__).resolve().parents[2] / "shared/cases/caffe2-zoo/resnet50"
IMAGE, SCORES = "gpu_0/data", "gpu_0/pred"
THREADS, ROUNDS, ROUND_SECONDS = 2, 7, 0.4


def resnet_inputs() -> dict[str, Any]:
    random = np.random.default_rng(0)
    recipes = json.loads((RESNET / "case.json").read_text())["generate"]
    return {name: random.uniform(r["low"], r["high"], r["shape"]).astype(np.float32) for name, r in recipes.items()}


def translate_resnet(arrays: dict[str, Any]) -> bytes:
    nodes, latest = [], {name: name for name in arrays}
    for index, op in enumerate((RESNET / "predict_net.pbtxt").read_text().split("\nop {")[1:]):
        [kind], [output] = (
            re.findall(r'^  type: "(.*)"', op, re.MULTILINE),
            re.findall(r'^  output: "(.*)"', op, re.MULTILINE),
        )
        inputs = [latest[name] for name in re.findall(r'^  input: "(.*)"', op, re.MULTILINE)]
        numbers = {name: int(value) for name, value in re.findall(r'name: "(\w+)"\s+i: (\d+)', op)}
        attributes: dict[str, Any] = {}
        if "kernel" in numbers:
            attributes = {"kernel_shape": [numbers["kernel"]] * 2, "strides": [numbers["stride"]] * 2}
            attributes["pads"] = [numbers.get("pad", 0)] * 4
        if kind == "FC":
            nodes.append(helper.make_node("Flatten", inputs[:1], ["flat"]))
            inputs[0], attributes = "flat", {"transB": 1}
        latest[output] = output if output == SCORES else f"value{index}"
        kind = {"SpatialBN": "BatchNormalization", "FC": "Gemm"}.get(kind, kind)
        nodes.append(helper.make_node(kind, inputs, [latest[output]], **attributes))
    image = helper.make_tensor_value_info(IMAGE, onnx.TensorProto.FLOAT, arrays[IMAGE].shape)
    scores = helper.make_tensor_value_info(SCORES, onnx.TensorProto.FLOAT, None)
    weights = [numpy_helper.from_array(array, name) for name, array in arrays.items() if name != IMAGE]
    graph = helper.make_graph(nodes, "resnet50", [image], [scores], weights)
    return bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9).SerializeToString()
    )


def compare(title: str, command: list[str], peer_model: str | bytes, feeds: dict[str, Any], fetch: str) -> None:
    """The two take turns, and each counts with its best round."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(peer_model, options, providers=["CPUExecutionProvider"])
    binary = command[0]
    flags = [*command[1:], "--fetch", fetch, "--threads", str(THREADS)]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([binary, "run", *flags, "--out", f"{folder}/out.npz"], check=True, stdout=subprocess.DEVNULL)
        [expected] = session.run([fetch], feeds)
        np.testing.assert_allclose(np.load(f"{folder}/out.npz")[fetch], expected, atol=1e-4 * np.abs(expected).max())
    ours, theirs = [], []
    for _ in range(ROUNDS):
        start, steps = time.perf_counter(), 0
        while time.perf_counter() - start < ROUND_SECONDS:
            session.run([fetch], feeds)
            steps += 1
        theirs.append((time.perf_counter() - start) / steps)
        time.sleep(0.1)  # Its threads spin for a while.
        report = subprocess.check_output([binary, "bench", *flags, "--steps", str(steps + 1), "--json"])
        ours.append(json.loads(report)["step_seconds"])
    print(f"{title}: {min(ours) * 1e3:.2f} ms, ONNX Runtime {min(theirs) * 1e3:.2f} ms, {min(theirs) / min(ours):.2f}x")


def main(binary: str, minilm: str, folder: str) -> None:
    arrays = resnet_inputs()
    np.savez(f"{folder}/resnet.npz", **arrays)
    command = [binary, str(RESNET / "predict_net.pbtxt"), "--inputs", f"{folder}/resnet.npz"]
    compare("ResNet-50", command, translate_resnet(arrays), {IMAGE: arrays[IMAGE]}, SCORES)
    for tokens in (16, 128):
        feeds = random_batch([tokens])
        np.savez(f"{folder}/minilm{tokens}.npz", **feeds)
        command = [binary, minilm, "--inputs", f"{folder}/minilm{tokens}.npz"]
        compare(f"MiniLM, {tokens} tokens", command, minilm, feeds, OUTPUT)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], sys.argv[2], sys.argv[3] if len(sys.argv) == 4 else scratch)
