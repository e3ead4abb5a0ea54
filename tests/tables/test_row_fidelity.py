"""A table job sends each shared value and each row whole, or is rejected before any request."""

import collections
import dataclasses
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from google.antigravity import types

from agsdk_notebook import InputError

CODES = [f"code-{index}-{'x' * 20}" for index in range(1100)]
CODEBOOK = pd.DataFrame({"code": CODES, "section": [index % 2 for index in range(len(CODES))]})
ASCII_PDF = b"%PDF-1.4\n" + b"1 0 obj << /Type /Catalog >> endobj\n" * 4


@dataclasses.dataclass
class Wrapper:
    content: object


LARGE_VALUES = {
    "frame": CODEBOOK,
    "polars frame": pl.DataFrame({"code": CODES}),
    "group by": CODEBOOK.groupby("section"),
    "polars group by": pl.DataFrame(CODEBOOK.to_dict("list")).group_by("section"),
    "index": pd.Index(CODES),
    "array": np.array(CODES),
    "set": set(CODES),
    "deque": collections.deque(CODES),
    "frame in a record": Wrapper(CODEBOOK),
    "long text": " ".join(CODES * 7),
}
parametrize_large_values = pytest.mark.parametrize("value", LARGE_VALUES.values(), ids=LARGE_VALUES)


def find_missing_codes(request):
    return sorted(set(CODES).difference(re.findall(r"code-\d+-x{20}", request.last_text)))


@parametrize_large_values
async def test_shared_value_is_sent_whole(chat, provider, value):
    await chat.each(["a"], "{{book}} {{row}}", variables={"book": value})
    await chat.ask("{{book}}", over=["a"], variables={"book": value})
    assert list(map(find_missing_codes, provider.requests)) == [[], []]


@parametrize_large_values
async def test_value_in_row_is_sent_whole(chat, provider, value):
    await chat.each([value, {"nested": value}], "{{row}}")
    await chat.ask("Summarize.", over=[{"nested": value}])
    assert list(map(find_missing_codes, provider.requests)) == [[], [], []]


def build_random_value(rng, codes, depth):
    """Return `codes` in a random nesting of containers, records and tables."""
    if not depth:
        return rng.choice([list, set, collections.deque, np.array, pd.Index, pd.Series, pl.Series, " ".join])(codes)
    split_index = rng.randrange(1, len(codes)) if len(codes) > 1 else 1
    parts = [part for part in (codes[:split_index], codes[split_index:]) if part]
    children = [build_random_value(rng, part, depth - 1) for part in parts]
    return rng.choice([list, tuple, collections.deque, Wrapper, lambda items: dict(enumerate(items))])(children)


@pytest.mark.parametrize("seed", range(20))
async def test_random_nested_value_is_sent_whole_as_row_and_as_shared_value(chat, provider, seed):
    rng = random.Random(seed)
    value = build_random_value(rng, CODES, rng.randrange(1, 4))

    await chat.each([value], "{{row}}")
    await chat.each(["a"], "{{book}} {{row}}", variables={"book": value})

    assert list(map(find_missing_codes, provider.requests)) == [[], []]


async def test_shared_attachment_is_sent_whole(chat, provider):
    text = "\n".join(CODES * 7)
    Path("codes.csv").write_text(text)

    await chat.each(["a"], "{{row}}", attach="codes.csv")
    await chat.ask("Summarize.", over=["a"], attach="codes.csv")

    assert [text in request.last_text for request in provider.requests] == [True, True]


async def test_shared_value_without_complete_text_is_rejected(chat, provider):
    variables = {"book": pl.LazyFrame({"code": CODES})}
    with pytest.raises(InputError, match=r"book: .*sends each value whole"):
        await chat.each(["a"], "{{book}} {{row}}", variables=variables)
    with pytest.raises(InputError, match=r"book: .*sends each value whole"):
        await chat.ask("{{book}}", over=["a"], variables=variables)
    assert provider.requests == []


async def test_shared_value_over_context_window_is_rejected(chat):
    chat.use(chat.model, context_window=4000)
    with pytest.raises(InputError, match="go with every row"):
        chat.create_table_job("each", [["a"]], "{{book}} {{row}}", variables={"book": CODEBOOK})


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        pytest.param(Path("a.pdf"), r"-a \{\{row\}\}.*str\(\)", id="path"),
        pytest.param({"file": Path("a.pdf")}, "holds a Path", id="path in a dict"),
        pytest.param(Wrapper(Path("a.pdf")), "holds a Path", id="path in a record"),
        pytest.param(ASCII_PDF, "a file as bytes", id="ASCII bytes"),
        pytest.param({"file": types.Document(data=ASCII_PDF, mime_type="application/pdf")}, "document", id="document"),
        pytest.param(object(), "holds a object", id="default repr"),
        pytest.param({"lazy": pl.LazyFrame({"n": [1]})}, "holds a LazyFrame", id="lazy table"),
    ],
)
async def test_row_without_complete_text_is_rejected(chat, provider, row, expected_message):
    with pytest.raises(InputError, match=expected_message):
        await chat.each([row], "{{row}}")
    with pytest.raises(InputError, match=expected_message):
        await chat.ask("Summarize.", over=[row])
    assert provider.requests == []


async def test_scored_prompt_omits_truth_column_and_reuses_sample(open_session, provider):
    frame = pd.DataFrame({"text": list("abcd"), "checked": "TRUTH"})
    await open_session().current_chat.each(frame, "{{row}}", sample=2, truth="checked")

    await open_session().current_chat.each(frame, "{{row}}")

    assert sorted(request.last_text for request in provider.requests) == [f'{{"text": "{text}"}}' for text in "abcd"]


async def test_scored_column_is_sent_by_prompt_that_names_it(chat, provider):
    frame = pd.DataFrame({"text": ["a"], "checked": "TRUTH"})
    await chat.each(frame, "{{row}}", truth="checked")
    await chat.each(frame, "{{row}} {{row.checked}}")
    assert provider.requests[-1].last_text.endswith(" TRUTH")


async def test_record_file_omits_truth_column_for_user_without_store(open_session, provider, tmp_path):
    frame = pd.DataFrame({"text": list("ab"), "checked": "TRUTH"})
    author = open_session()
    author.record("answers.jsonl")
    await author.current_chat.each(frame, "{{row}}", truth="checked")
    await author.close()
    shutil.rmtree(tmp_path / ".agsdk")

    colleague = open_session()
    colleague.record("answers.jsonl")
    await colleague.current_chat.each(frame, "{{row}}")

    assert len(provider.requests) == 2
