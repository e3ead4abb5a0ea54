"""Each word of a random input is in the request, or is covered by an omission that the request reports."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from agsdk_notebook.output_buffer import OutputBuffer
from agsdk_notebook.redaction import Redactor
from agsdk_notebook.values.describe import ValueDescription, describe_value
from agsdk_notebook.values.files import describe_file
from agsdk_notebook.values.notebook_cells import NotebookCell
from agsdk_notebook.values.prompt import Prompt
from agsdk_notebook.values.render_context import RenderContext

WORD_PATTERN = re.compile(r"7\d{6}")
#: Text that resembles what a filter might remove. Each has one `{}` for a word.
DECORATIONS = [
    "{}",
    "/home/{}/shoes",
    "C:\\Users\\{}\\a",
    "/tmp/{}/a/b",
    "Wall time: {}",
    "{} [00:01<00:02, 3.5it/s]",
    "<a at 0x{}>",
    '"{}",é',
]


class InputFactory:
    """Generates inputs from unique words, and records how many words each unit of an omission can hold."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.words = []
        self.words_per_unit = {}

    def make_word(self):
        self.words.append(str(7_000_000 + len(self.words)))
        return self.words[-1]

    def make_text(self, word_count, separator=" "):
        return separator.join(self.rng.choice(DECORATIONS).format(self.make_word()) for _ in range(word_count))

    def make_string(self):
        return self.make_text(self.rng.choice([0, 3, 2000, 12_000]), "\n")

    def make_columns(self):
        row_count, column_count, word_count = self.rng.choice(
            [(0, 2, 1), (5, 3, 1), (6, 2, 90), (7, 45, 1), (30, 45, 1), (77, 2, 3), (77, 2, 12), (1001, 1, 1)]
        )
        self.words_per_unit = {"row": column_count * word_count, "column": row_count * word_count}
        return {f"c{index}": [self.make_text(word_count) for _ in range(row_count)] for index in range(column_count)}

    def make_pandas_frame(self):
        return pd.DataFrame(self.make_columns())

    def make_polars_frame(self):
        return pl.DataFrame(self.make_columns())

    def make_array(self):
        shape = self.rng.choice([(5,), (1000,), (1001,), (2, 600), (40, 40), (7, 3, 50)])
        self.words_per_unit = {"value": 1}
        return np.array([int(self.make_word()) for _ in range(np.prod(shape))]).reshape(shape)

    def make_container(self):
        word_count = self.rng.choice([1, 20, 900])
        items = [self.make_text(word_count) for _ in range(self.rng.choice([1, 4, 2000 // word_count]))]
        container = self.rng.choice([list, tuple, set, lambda values: dict(enumerate(values))])(items)
        for _ in range(self.rng.choice([0, 1, 3, 8, 9])):
            container = self.rng.choice([[container], {"key": container}])
        self.words_per_unit = {"item": word_count, "value": word_count}
        if isinstance(container, list | dict):  # Below the depth limit, one value can be the whole container.
            self.words_per_unit["value"] = len(self.words)
        return container

    def make_output(self):
        text = self.make_text(self.rng.choice([1, 10, 500]), "\n") + "\n"
        return self.rng.choice(
            [
                {"output_type": "stream", "name": "stdout", "text": text},
                {"output_type": "stream", "name": "stderr", "text": text},
                {"output_type": "display_data", "data": {"text/plain": text}},
                {"output_type": "display_data", "data": {"text/markdown": text}},
                {"output_type": "error", "ename": "KeyError", "evalue": "1", "traceback": text.splitlines()},
            ]
        )


def append_value(prompt, value):
    prompt.append_value("value", describe_value("value", value, str))


def append_text_file(prompt, factory):
    encoding = factory.rng.choice(["utf-8", "utf-16"])
    Path("log.txt").write_text(factory.make_text(factory.rng.choice([1, 50, 3000]), "\n"), encoding)
    factory.words_per_unit = {"line": 1}
    prompt.append_value("log.txt", describe_file("log.txt", Redactor(), max_characters=factory.rng.choice([0, 5000])))


def append_notebook_file(prompt, factory):
    cells = [
        {
            "cell_type": "code",
            "source": factory.make_text(factory.rng.choice([1, 400])),
            "outputs": [factory.make_output() for _ in range(factory.rng.randrange(3))],
        }
        for _ in range(factory.rng.choice([1, 4, 30]))
    ]
    Path("other.ipynb").write_text(json.dumps({"nbformat": 4, "cells": cells}))
    prompt.add_attachments("other.ipynb", Redactor())


def append_captured_output(prompt, factory):
    buffer = OutputBuffer(max_head_characters=factory.rng.choice([500, 50_000]))
    has_progress_bar = factory.rng.random() < 0.5
    for step in range(factory.rng.choice([1, 90, 600])):
        if has_progress_bar:
            buffer.write(f"\r{step}it [00:01, 3.5it/s]", "stderr")
        buffer.write(factory.make_text(1))
        buffer.write("\n")
    context = RenderContext("cell", str)
    cell = NotebookCell(1, "id", "code", "", buffer.outputs, output_buffer=buffer)
    text = cell.render(context, image_placeholder="", sends_images=False, sends_traceback=False).output
    prompt.append_value("cell", ValueDescription("output", text, omissions=tuple(context.omissions)))


APPEND_FUNCTIONS = {
    "text": lambda prompt, factory: append_value(prompt, factory.make_string()),
    "pandas": lambda prompt, factory: append_value(prompt, factory.make_pandas_frame()),
    "polars": lambda prompt, factory: append_value(prompt, factory.make_polars_frame()),
    "array": lambda prompt, factory: append_value(prompt, factory.make_array()),
    "container": lambda prompt, factory: append_value(prompt, factory.make_container()),
    "text file": append_text_file,
    "notebook file": append_notebook_file,
    "captured output": append_captured_output,
}


def count_covered_words(omission, factory):
    """Return the most words that `omission` can account for. A cut may split a word at each of its ends."""
    if omission.unit == "character":
        return omission.count // 7 + 2
    return omission.count * factory.words_per_unit[omission.unit]


@pytest.mark.slow
@pytest.mark.parametrize("kind", APPEND_FUNCTIONS)
def test_each_word_is_sent_or_covered_by_a_reported_omission(kind):
    outcomes = set()
    for seed in range(20):
        factory = InputFactory(seed)
        prompt = Prompt()
        APPEND_FUNCTIONS[kind](prompt, factory)
        request_text = prompt.to_message().text
        missing_words = set(factory.words) - set(WORD_PATTERN.findall(request_text))
        assert len(missing_words) <= sum(count_covered_words(item, factory) for item in prompt.omissions), seed
        assert bool(prompt.omissions) == bool(missing_words), seed
        assert all(str(omission) in request_text for omission in prompt.omissions), seed
        outcomes.add(bool(missing_words))
    assert outcomes == {True, False}


@pytest.mark.parametrize("method", ["make_string", "make_pandas_frame", "make_polars_frame", "make_array"])
def test_value_within_max_characters_is_described_whole(method):
    for seed in range(5):
        factory = InputFactory(seed)
        description = describe_value("value", getattr(factory, method)(), str, max_characters=10**6)
        assert description.omissions == ()
        assert set(WORD_PATTERN.findall(description.text)) == set(factory.words)
