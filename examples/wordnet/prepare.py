"""Writes the models and the data of docs/fine-tuning.md into the current folder.

Usage: prepare.py TRAINING_ROWS TEST_ROWS

The encoder is Xenova/all-MiniLM-L6-v2 (Apache 2.0), from Hugging Face. The definitions and their categories are those
of WordNet 3.0, Copyright 2006 by Princeton University, as Debian's wordnet-base ships them. WORDNET names another
folder that holds data.noun.
"""

import os
import random
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnx

ENCODER = "Xenova/all-MiniLM-L6-v2"
WIDTH = 384
TOKENS = 16  # A definition starts with what matters most.
FIRST_CATEGORY, CATEGORIES = 3, 26  # WordNet numbers them from noun.Tops to noun.time.

# The encoder's other inputs follow from the tokens, of which 0 is padding.
BEFORE = """before () => () {
    is_word = Cast <to = 9> (input_ids)
    attention_mask = Cast <to = 7> (is_word)
    token_type_ids = Sub (input_ids, input_ids)
}"""
MEAN_OF_WORDS = """pooling () => () {
    word_weights = Cast <to = 1> (is_word)
    word_column = Unsqueeze <axes = [2]> (word_weights)
    words = Mul (last_hidden_state, word_column)
    word_sum = ReduceSum <axes = [1], keepdims = 0> (words)
    word_count = ReduceSum <axes = [1], keepdims = 0> (word_column)
    embedding = Div (word_sum, word_count)
}"""


def head_like(encoder: onnx.ModelProto) -> onnx.ModelProto:
    """A linear layer from an embedding to a score for each category. It starts at zero."""
    weights = {"head.weight": np.zeros((WIDTH, CATEGORIES), np.float32), "head.bias": np.zeros(CATEGORIES, np.float32)}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Gemm", ["embedding", *weights], ["logits"])],
        "head",
        [onnx.helper.make_tensor_value_info("embedding", onnx.TensorProto.FLOAT, ["rows", WIDTH])],
        [onnx.helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["rows", CATEGORIES])],
        [onnx.numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    return onnx.helper.make_model(graph, opset_imports=encoder.opset_import, ir_version=encoder.ir_version)


def write_models() -> None:
    model = onnx.load(hf_hub_download(ENCODER, "onnx/model.onnx"))
    head = head_like(model)
    onnx.save(head, "head.onnx")
    graph = model.graph
    before, pooling = onnx.parser.parse_graph(BEFORE), onnx.parser.parse_graph(MEAN_OF_WORDS)
    classifier = onnx.helper.make_graph(
        [*before.node, *graph.node, *pooling.node, *head.graph.node],
        "classifier",
        [value for value in graph.input if value.name == "input_ids"],
        head.graph.output,
        [*graph.initializer, *head.graph.initializer],
    )
    graph.CopyFrom(classifier)
    onnx.save(model, "classifier.onnx")


def definitions() -> list[tuple[str, int]]:
    """Each text once, without its examples of use, so that no test row is also a training row."""
    categories = {}
    nouns = Path(os.environ.get("WORDNET", "/usr/share/wordnet"), "data.noun")
    for line in nouns.read_text(encoding="utf-8").splitlines():
        if not line.startswith(" "):  # The licence is indented.
            fields, gloss = line.split(" | ", 1)
            categories[gloss.split(";")[0].strip()] = int(fields.split()[1]) - FIRST_CATEGORY
    return list(categories.items())


def write_data(training_rows: int, test_rows: int) -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER, "tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    rows = definitions()
    random.Random(0).shuffle(rows)
    for name, part in (("test", rows[:test_rows]), ("train", rows[test_rows : test_rows + training_rows])):
        Path(name).mkdir(exist_ok=True)
        np.save(f"{name}/ids.npy", np.array([tokenizer.encode(text).ids for text, _ in part], np.int64))
        np.save(f"{name}/label.npy", np.array([category for _, category in part], np.int64))


if __name__ == "__main__":
    write_models()
    write_data(int(sys.argv[1]), int(sys.argv[2]))
