"""The keys and the widgets of the labelling form."""

from types import SimpleNamespace
from typing import Annotated, Literal

import pydantic
import pytest

from agsdk_notebook import InputError
from agsdk_notebook.views.label_form import LabelForm
from tests.support.labels import LABEL_PATH, Review, Tone, get_labels, open_sample, type_keys

Intent = Literal["card_arrival_estimate", "card_arrival", "lost_card", "top_up_failed"]


@pytest.mark.parametrize(
    ("schema", "keys", "expected"),
    [
        (Intent, "card arr\n", "card_arrival"),
        (Intent, "FAIL top\n", "top_up_failed"),
        (Intent, "arr2", "card_arrival_estimate"),
        (Literal[0, 1, 2], "1", 1),
        (Literal[10, 1, 0], "1\n", 1),
        (Literal["2 stars", "1 star"], "1\n", "1 star"),
        (bool, "n\n", False),
        (list[Tone], "\n", []),
        (list[Tone], "3121\n", ["neutral", "negative"]),
    ],
)
def test_keys_select_choice(schema, keys, expected):
    sample = open_sample(schema=schema)
    type_keys(sample, keys)
    assert get_labels(sample) == {3: expected}


@pytest.mark.parametrize(
    ("schema", "keys", "message"),
    [
        (Tone, "4", "no choice 4"),
        (Tone, "xyz\n", "no choice 'xyz'"),
        (Tone, "\n", "Select a value"),
        (Annotated[list[Tone], pydantic.Field(min_length=1, max_length=2)], "123\n", "Select 1 to 2"),
    ],
)
def test_invalid_keys_save_nothing(schema, keys, message):
    with pytest.raises(InputError, match=message):
        type_keys(open_sample(schema=schema), keys)
    assert not LABEL_PATH.exists()


def test_back_corrects_label_and_enter_keeps_next_one():
    sample = open_sample()
    type_keys(sample, "11,,2\n3")
    assert get_labels(sample) == {3: "neutral", 7: "positive", 5: "negative"}
    assert len(LABEL_PATH.read_text().splitlines()) == 4


def test_back_within_row_returns_to_its_first_field():
    sample = open_sample(schema=Review)
    type_keys(sample, "1\n1" + "1,2\n1")
    assert get_labels(sample, "tone") == {3: "positive", 7: "neutral"}


def test_skipped_row_can_be_labelled_after_last_row():
    sample = open_sample(sample_size=3)
    editor = type_keys(sample, "1.1")
    editor.open_skipped_row()
    editor.type_text("2")
    assert sample.format_progress() == "3 of 3 rows labelled"


def test_keys_after_last_row_change_nothing():
    sample = open_sample(sample_size=1)
    type_keys(sample, "12.\nneg\n")
    assert get_labels(sample) == {3: "positive"}


def test_failed_save_stays_on_row_and_can_be_retried():
    sample = open_sample()
    editor = type_keys(sample, "")
    LABEL_PATH.mkdir()
    with pytest.raises(InputError, match="Cannot read"):
        editor.type_text("1")
    LABEL_PATH.rmdir()
    editor.type_text("2")
    assert get_labels(sample) == {3: "neutral"}


@pytest.mark.parametrize(
    ("input_values", "expected"),
    [
        (["1", "1"], ["positive", "positive"]),
        (["1", "12", "123"], ["positive", "neutral", "negative"]),
        (["n", "ne", "neg", "ne", "neu", "neu\n", "1"], ["neutral", "positive"]),
    ],
    ids=["repeated key", "keys sent before the input is cleared", "edited search"],
)
async def test_each_key_in_input_is_applied_once(input_values, expected):
    sample = open_sample()
    form = LabelForm(sample, SimpleNamespace(update=lambda outputs: None))
    for value in input_values:
        form._input.set_state({"value": value})
    form.close()
    assert [labels["answer"] for labels in sample.labels_by_rank.values()] == expected
