"""The label file of `%agent label`: its stored format, and files that were merged, converted or damaged."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

from agsdk_notebook import InputError
from tests.support.labels import LABEL_PATH, Review, get_labels, open_sample, type_keys

#: Users have files in this format. Never regenerate it.
FORMAT_1_PATH = Path(__file__).parents[1] / "fixtures" / "labels-1.jsonl"
FORMAT_1_TABLE = pd.DataFrame(
    {
        "text": ["Trop cher.\nÇa suffit", "Fine", "Fine", "Late", None],
        "stars": [1, 4, 4, None, 2.1],
        "day": pd.to_datetime(["2027-01-01", "2027-01-02", "2027-01-02", "2027-01-03", None]),
        "verified": [True, False, False, True, True],
        "tags": [["a", "b"], [], [], ["c"], [1]],
    }
)
FORMAT_1_KEYS = "32\n1" + "2\n2" + "13\n2" + "." + "11\n2" + ",3"
THREE_LABELS = {3: "positive", 7: "neutral", 5: "negative"}


@pytest.fixture
def saved_text():
    type_keys(open_sample(), "123")
    return LABEL_PATH.read_text()


def read_records_without_time(path):
    return [json.loads(line) | {"time": None} for line in path.read_text().splitlines()]


def test_format_1_fixture_loads_its_labels():
    shutil.copy(FORMAT_1_PATH, LABEL_PATH)
    sample = open_sample(FORMAT_1_TABLE, Review)
    assert get_labels(sample, "tone") == {0: "negative", 2: "neutral", 3: "negative", 4: "positive"}
    assert get_labels(sample, "topics") == {0: ["price"], 2: [], 3: ["delivery"], 4: ["quality"]}
    assert get_labels(sample, "urgent") == {0: False, 2: False, 3: True, 4: False}
    assert sample.frame.attrs["skipped"] == [1]


def test_written_records_equal_format_1_fixture():
    type_keys(open_sample(FORMAT_1_TABLE, Review), FORMAT_1_KEYS)
    assert read_records_without_time(LABEL_PATH) == read_records_without_time(FORMAT_1_PATH)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_saved_on_windows_loads_and_accepts_labels(saved_text, encoding):
    LABEL_PATH.write_bytes(saved_text.strip().replace("\n", "\r\n").encode(encoding))
    type_keys(open_sample(), "1")
    assert get_labels(open_sample()) == THREE_LABELS | {2: "positive"}


def test_git_conflict_loads_both_sides_and_newest_label_wins(saved_text):
    Path("base").write_text(saved_text)
    type_keys(open_sample(), "11")
    LABEL_PATH.rename("theirs")
    LABEL_PATH.write_text(saved_text)
    type_keys(open_sample(), "2")
    subprocess.run(["git", "merge-file", "--diff3", LABEL_PATH, "base", "theirs"], check=False)
    assert "<<<<<<<" in LABEL_PATH.read_text()
    assert get_labels(open_sample()) == THREE_LABELS | {2: "neutral", 8: "positive"}


def test_correction_replaces_label_that_has_future_time(saved_text):
    LABEL_PATH.write_text(saved_text.replace('"time": "20', '"time": "29'))
    type_keys(open_sample(), ",1")
    assert get_labels(open_sample())[5] == "positive"


@pytest.mark.parametrize("kept_length", [1, 16, 60, -2])
def test_incomplete_last_line_is_reported_and_kept(saved_text, kept_length):
    *lines, last_line = saved_text.splitlines(keepends=True)
    damaged_text = "".join(lines) + last_line[:kept_length]
    LABEL_PATH.write_text(damaged_text)
    type_keys(open_sample(), "3")
    sample = open_sample()
    assert get_labels(sample) == THREE_LABELS
    assert "Line 3 of labels.jsonl is not complete JSON" in sample.format_summary()
    assert LABEL_PATH.read_text().startswith(damaged_text)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"agsdk_labels": 1', '"agsdk_labels": 2', "line 1 .* format 2.* Upgrade agsdk-notebook"),
        ('"agsdk_labels": 1', '"id": 1', "line 1 .* not a label record"),
        ('{"agsdk', "text,label\n", "line 1 .* not a label record"),
        ('"time": "', '"time": "x', "line 1 .* not a label record"),
        ("neutral", "nuetral", "'nuetral' for the field 'answer'"),
    ],
)
def test_invalid_file_is_refused(saved_text, old, new, message):
    LABEL_PATH.write_text(saved_text.replace(old, new))
    with pytest.raises(InputError, match=message):
        open_sample()


def test_open_form_does_not_append_to_newer_format():
    sample = open_sample()
    LABEL_PATH.write_text('{"agsdk_labels": 2}\n')
    with pytest.raises(InputError, match="Upgrade"):
        type_keys(sample, "1")
    assert LABEL_PATH.read_text() == '{"agsdk_labels": 2}\n'


def test_form_continues_after_rows_that_another_writer_labelled():
    editor = type_keys(open_sample(), "")
    type_keys(open_sample(), "222")
    editor.type_text("13")
    assert get_labels(open_sample()) == {3: "positive", 7: "neutral", 5: "neutral", 2: "negative"}


def test_concurrent_writers_lose_no_label():
    def save_label(rank):
        open_sample().save_labels(rank, {"answer": "neutral"})

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(save_label, range(10)))
    assert len(get_labels(open_sample())) == 10
