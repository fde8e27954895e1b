"""Holds the operators of the domain com.microsoft against ONNX Runtime: as they are read, and as they are exported.

Usage: microsoft_operators.py BACKFLOW [WORD]      only the cases whose text has that word
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnxruntime

import onnx

Array = npt.NDArray[Any]
Case = tuple[str, Sequence[Array | None], int, dict[str, Any]]  # Type, inputs, count of outputs, attributes.

RANDOM = np.random.default_rng(0)
UNWRITTEN = {"SkipLayerNormalization": (1, 2), "SkipSimplifiedLayerNormalization": (1, 2)}  # by ONNX Runtime on a CPU


def floats(*shape: int) -> Array:
    return RANDOM.uniform(-1, 1, shape).astype(np.float32)


def ints(values: Any, dtype: type = np.int32) -> Array:
    return np.array(values, dtype)


def bytes_of(dtype: type, *shape: int) -> Array:
    """Small ones, since ONNX Runtime's sums of two products saturate on some processors."""
    return RANDOM.integers(0, 60, shape).astype(dtype)


def attention_cases() -> Iterator[Case]:
    x, weights, bias, heads = floats(2, 3, 6), floats(6, 24), floats(24), {"num_heads": 2}
    raw = ints([[1, 1, 0], [0, 1, 1]])
    masks = [None, ints([3, 2]), ints([3, 0]), ints([3, 2, 1, 0]), raw, ints([[1], [1]]), ints([np.tri(3), np.eye(3)])]
    for mask in masks:
        yield "Attention", [x, weights, bias, mask], 1, heads
    yield "Attention", [x, weights, bias, raw], 1, heads | {"mask_filter_value": -1.5, "scale": 0.3}
    yield "Attention", [x, weights, bias, raw, None, floats(1, 2, 3, 3)], 1, heads | {"unidirectional": 1}
    yield "Attention", [x, weights, bias], 1, heads | {"qkv_hidden_sizes": [6, 6, 12]}
    past, long_mask = floats(2, 2, 2, 2, 4), ints([[1, 0, 1, 1, 1], [1, 1, 1, 1, 0]])
    yield "Attention", [x, weights, bias, long_mask, past], 2, heads | {"unidirectional": 1}
    yield "Attention", [x[:, :1], weights, bias, None, past], 2, heads | {"unidirectional": 1}
    quantised = [bytes_of(np.uint8, 2, 3, 6), bytes_of(np.int8, 6, 24), bias, ints(0.02, np.float32), floats(24) / 30]
    yield "QAttention", [*quantised, ints([3, 2]), ints(30, np.uint8), bytes_of(np.int8, 24)], 1, heads

    q, k, v, kept = floats(2, 3, 8), floats(2, 3, 8), floats(2, 3, 8), [floats(2, 2, 2, 4), floats(2, 2, 2, 4)]
    yield "MultiHeadAttention", [q, floats(2, 5, 8), floats(2, 5, 6), floats(22), ints([5, 2])], 1, heads
    yield "MultiHeadAttention", [q, *kept, bias], 1, heads | {"scale": 2.0}
    yield "MultiHeadAttention", [q, k, v, bias, long_mask, floats(2, 1, 3, 5), *kept], 3, heads | {"unidirectional": 1}
    yield "MultiHeadAttention", [q[:, :1], k, v], 1, heads | {"unidirectional": 1}


def grouped_cases() -> Iterator[Case]:
    name, heads = "GroupQueryAttention", {"num_heads": 4, "kv_num_heads": 2}
    q, k, v, angles = floats(2, 4, 64), floats(2, 4, 32), floats(2, 4, 32), [floats(9, 8), floats(9, 8)]
    prompt = [None, None, ints([3, 3]), ints(4)]
    yield name, [q, k, v, *prompt], 3, heads
    yield name, [q, k, v, *prompt], 3, heads | {"local_window_size": 2, "softcap": 0.5, "scale": 0.4}
    yield name, [floats(2, 4, 128), None, None, *prompt, *angles], 3, heads | {"do_rotary": 1}
    places = ints([[1, 0, 5, 2], [3, 3, 4, 8]], np.int64)
    yield name, [q, k, v, *prompt, *angles, places, floats(1, 4, 4, 4)], 3, heads | {"do_rotary": 1}
    past, step = [floats(2, 2, 5, 16), floats(2, 2, 5, 16)], [q[:, :1], k[:, :1], v[:, :1]]
    yield name, [*step, *past, ints([5, 2]), ints(6), *angles], 3, heads | {"do_rotary": 1, "rotary_interleaved": 1}
    yield name, [*step, *past, ints([5, 2]), ints(6), *angles, places[:, 2:3]], 3, heads | {"do_rotary": 1}
    yield name, [*step, *past, ints([3, 1]), ints(4)], 3, heads  # A cache with room to spare.
    yield (
        name,
        [q[:1], k[:1], v[:1], past[0][:1], past[1][:1], ints([8]), ints(9), *angles],
        3,
        heads | {"do_rotary": 1},
    )
    wide = [floats(2, 4, 128), floats(2, 4, 64), floats(2, 4, 64)]
    yield name, [*wide, *prompt, *angles], 3, heads | {"do_rotary": 1}

    for x in (floats(2, 4, 32), floats(2, 3, 4, 16)):
        yield "RotaryEmbedding", [x, places, *angles], 1, {}
        yield "RotaryEmbedding", [x, ints([2], np.int64), *angles], 1, {"interleaved": 1}
    yield "RotaryEmbedding", [floats(2, 4, 40), places, *angles], 1, {"num_heads": 2, "rotary_embedding_dim": 16}


def norm_cases() -> Iterator[Case]:
    x, vectors = floats(2, 3, 4), [floats(4), floats(4), floats(4)]
    yield "SimplifiedLayerNormalization", [x, vectors[0]], 2, {}
    yield "SimplifiedLayerNormalization", [x, floats(3, 4)], 1, {"axis": 1, "epsilon": 0.1}
    yield "SkipLayerNormalization", [x, floats(2, 3, 4), *vectors], 4, {"epsilon": 0.1}
    yield "SkipLayerNormalization", [x, floats(3, 4), vectors[0], None, vectors[2]], 1, {"epsilon": 1e-5}
    yield "SkipSimplifiedLayerNormalization", [x, floats(1, 3, 4), *vectors[:2]], 4, {"epsilon": 0.1}
    ids, flags, tables = ints([[4, 0, 2], [1, 1, 3]]), ints([[1, 1, 0], [1, 0, 0]]), [floats(5, 4), floats(6, 4)]
    yield "EmbedLayerNormalization", [ids, flags, *tables, floats(2, 4), *vectors[:2], flags], 3, {"epsilon": 0.1}
    yield "EmbedLayerNormalization", [ids, None, *tables, None, *vectors[:2], None, ids[:1]], 2, {}
    stored = [bytes_of(np.uint8, *shape) for shape in ((5, 4), (6, 4), (2, 4), (4,), (4,))]
    scales, zeros = [floats() for _ in stored], [bytes_of(np.uint8) for _ in stored]
    yield "QEmbedLayerNormalization", [ids, flags, *stored, flags, *scales, *zeros], 2, {}


def fused_cases() -> Iterator[Case]:
    x, bias = floats(2, 3, 4) * 3, floats(4)
    for name in ("Gelu", "FastGelu", "QuickGelu"):
        yield name, [x], 1, {}
    for name in ("BiasGelu", "FastGelu"):
        yield name, [x, bias], 1, {}
    yield "QuickGelu", [x], 1, {"alpha": 1.0}
    yield "FusedMatMul", [x, bias], 1, {"alpha": 0.5}
    yield "FusedMatMul", [x, floats(5, 3)], 1, {"transA": 1, "transB": 1}
    yield "FusedMatMul", [floats(3, 2, 5, 4), floats(6, 2, 5, 4)], 1, {"transBatchA": 1, "transBatchB": 1, "transB": 1}
    gemm = [floats(3, 5), floats(4, 5), bias]
    yield "FusedGemm", gemm, 1, {"transB": 1, "activation": "Relu", "beta": 2.0}
    yield "FusedGemm", gemm, 1, {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.2}
    conv = [floats(1, 2, 5, 5), floats(4, 2, 3, 3), bias]
    yield "FusedConv", conv, 1, {"activation": "Clip", "activation_params": [0.0, 0.6], "strides": [2, 2]}
    yield "FusedConv", conv, 1, {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]}
    yield "FusedConv", [*conv, floats(1, 4, 5, 5)], 1, {"activation": "Relu", "pads": [1, 1, 1, 1]}
    b, scales, zeros = bytes_of(np.int8, 4, 5), floats(5), bytes_of(np.int8, 5)
    yield "DynamicQuantizeMatMul", [x, b, scales, zeros, floats(5)], 1, {}
    yield "DynamicQuantizeMatMul", [x, b, floats(1)], 1, {}
    a = bytes_of(np.uint8, 2, 3, 4)
    yield "MatMulIntegerToFloat", [a, b, floats(1), scales, ints([7], np.uint8), zeros, floats(5)], 1, {}
    yield "MatMulIntegerToFloat", [a, b, floats(1), floats(1)], 1, {}


def model_of(case: Case) -> tuple[onnx.ModelProto, dict[str, Array]]:
    kind, arrays, count, attributes = case
    names = ["" if array is None else f"x{i}" for i, array in enumerate(arrays)]
    feeds = {name: np.array(array) for name, array in zip(names, arrays) if name}
    outputs = ["" if i in UNWRITTEN.get(kind, ()) else f"y{i}" for i in range(count)]
    domain = "" if kind == "SimplifiedLayerNormalization" else "com.microsoft"
    helper = onnx.helper
    graph = helper.make_graph(
        [helper.make_node(kind, names, outputs, domain=domain, **attributes)],
        kind,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs if name],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9), feeds


def served(path: Path, feeds: dict[str, Array]) -> dict[str, Array]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    results = session.run(None, {port.name: feeds[port.name] for port in session.get_inputs()})
    return {port.name: result for port, result in zip(session.get_outputs(), results)}


def hold(backflow: str, case: Case, folder: Path) -> None:
    def command(name: str, *words: str | Path) -> None:
        given = [backflow, name, folder / "model.onnx", "--inputs", folder / "in.npz", "--threads", "1", *words]
        if (done := subprocess.run(given, capture_output=True, text=True, check=False)).returncode != 0:
            raise AssertionError(done.stdout + done.stderr)

    model, feeds = model_of(case)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "in.npz", allow_pickle=False, **feeds)
    expected = served(folder / "model.onnx", feeds)
    command("run", "--out", folder / "out.npz")
    command("export", "--out", folder / "exported.onnx")
    for way, results in (("run", np.load(folder / "out.npz")), ("export", served(folder / "exported.onnx", feeds))):
        for name, value in expected.items():
            np.testing.assert_allclose(results[name], value, 1e-4, 1e-5, err_msg=f"{way}: {name}", strict=True)


def main(backflow: str, word: str = "") -> None:
    onnxruntime.set_default_logger_severity(3)  # Errors only.
    cases = [*attention_cases(), *grouped_cases(), *norm_cases(), *fused_cases()]
    faults = []
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            text = f"{case[0]} {case[3]} of {[None if array is None else array.shape for array in case[1]]}"
            try:
                if word in text:
                    hold(backflow, case, Path(folder))
            except AssertionError as fault:
                faults.append(f"{text}: {fault}")
    if faults:
        sys.exit("\n\n".join(faults))
    print("the operators of com.microsoft agree with ONNX Runtime")


if __name__ == "__main__":
    main(*sys.argv[1:])
