"""Cyclic, deeply nested and oversized inputs raise `InputError` before any request."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from agsdk_notebook import InputError


@dataclasses.dataclass
class Link:
    target: object = None


def make_cyclic_dict():
    row = {}
    row["left"] = row
    row["right"] = row
    return row


def make_nested_list():
    row = ["text"]
    for _ in range(600):
        row = [row]
    return row


def make_cyclic_dataclass():
    link = Link()
    link.target = link
    return link


@pytest.mark.parametrize("make_row", [make_cyclic_dict, make_nested_list])
@pytest.mark.parametrize("make_table", [list, lambda values: pd.DataFrame({"value": values})], ids=["list", "frame"])
async def test_each_rejects_recursive_row(chat, provider, make_row, make_table):
    with pytest.raises(InputError, match="contains itself"):
        await chat.each(make_table(["text", make_row()]), "Label {{row}}")
    assert provider.requests == []


async def test_each_fails_only_the_row_whose_nested_table_contains_itself(chat, provider):
    values = np.empty(1, dtype=object)
    series = pd.Series(values, dtype=object, copy=False)
    values[0] = series
    results = await chat.each(["text", {"table": series}], "Label {{row}}")
    assert "contains itself" in results.error[1]
    assert len(provider.requests) == 1


@pytest.mark.parametrize("make_row", [make_cyclic_dict, make_nested_list, make_cyclic_dataclass])
async def test_over_rejects_recursive_row(chat, provider, make_row):
    with pytest.raises(InputError, match="contains itself"):
        await chat.ask("Summarize", over=[make_row()])
    assert provider.requests == []


@pytest.mark.parametrize("value", ["[" * 5000 + "]" * 5000, "9" * 5000], ids=["nesting", "digits"])
async def test_project_config_with_unparsable_value_is_rejected(chat, value):
    Path("agsdk.toml").write_text(f"rpm = {value}")
    with pytest.raises(InputError, match=r"agsdk\.toml: a value is nested too deeply"):
        await chat.ask("Hi")


async def test_deeply_nested_notebook_attachment_is_rejected(chat):
    Path("nested.ipynb").write_text("[" * 200_000)
    with pytest.raises(InputError, match="is not a notebook"):
        await chat.ask("Hi", attach="nested.ipynb")


@pytest.mark.parametrize(
    "value", ["[" * 200_000, "[" * 900 + "]" * 900, "9" * 5000], ids=["parser limit", "Python limit", "digits"]
)
async def test_trigger_file_with_unparsable_value_is_rejected(session, value):
    entry = f'{{"name": "a", "prompt": "Hi", "type": "reaction", "emoji": "eyes", "channels": {value}}}'
    Path("triggers.json").write_text(f'{{"triggers": [{entry}]}}')
    with pytest.raises(InputError, match=r"triggers\.json"):
        await session.triggers.load("triggers.json")


async def test_oversized_trigger_file_is_rejected(session):
    with Path("triggers.json").open("wb") as file:
        file.truncate(5 * 10**9)  # The file is sparse.
    with pytest.raises(InputError, match="over 10 MB"):
        await session.triggers.load("triggers.json")
