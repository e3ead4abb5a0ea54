"""The descriptions of Python objects, figures and images, and their position in a prompt."""

import dataclasses
import subprocess
import sys

import pandas as pd
import pytest
from google.antigravity import types
from matplotlib.figure import Figure
from PIL import Image

from agsdk_notebook.values.describe import describe_value

PNG_BASE64_PREFIX = "iVBORw0KGgo"
PRINT_SET_DESCRIPTION = """
from agsdk_notebook.values.describe import describe_value
print(describe_value("", [{"a", "b", 1, frozenset("xyz")}], str))
"""


class FailingRepr:
    def __repr__(self):
        raise RuntimeError


class HugeRepr:
    def __repr__(self):
        return "x" * 10**7


@dataclasses.dataclass
class Point:
    tags: set


def describe(value):
    return describe_value("value", value, str)


def make_recursive_list():
    items = []
    items += [items] * 50
    return items


@pytest.mark.parametrize(
    ("value", "expected_text"),
    [
        pytest.param([FailingRepr()], "[<FailingRepr whose repr raised RuntimeError>]", id="repr raises"),
        pytest.param(Point({"b", "a"}), "Point(tags={'a', 'b'})", id="set in dataclass"),
        pytest.param(object(), "<object object>", id="memory address"),
    ],
)
def test_object_with_unreliable_repr_has_deterministic_description(value, expected_text):
    assert describe(value).text == expected_text


def test_iterator_is_described_without_being_consumed():
    iterator = iter([1, 2])
    assert describe({"it": iterator}).text == "{'it': <list_iterator: an iterator, left unread>}"
    assert list(iterator) == [1, 2]


@pytest.mark.parametrize(
    "make_value",
    [
        pytest.param(HugeRepr, id="huge repr"),
        pytest.param(make_recursive_list, id="recursive list"),
        pytest.param(lambda: list(range(10**6)), id="long list"),
        pytest.param(lambda: dict.fromkeys(range(1000), "x" * 1000), id="large dict"),
    ],
)
def test_description_of_large_object_is_truncated_with_marker(make_value):
    text = describe(make_value()).text
    assert len(text) < 16_000
    assert "left out" in text


def test_function_is_described_by_its_source():
    assert describe(make_recursive_list).text.startswith("def make_recursive_list():")


def test_description_of_set_does_not_depend_on_hash_seed():
    command = [sys.executable, "-c", PRINT_SET_DESCRIPTION]
    outputs = {subprocess.check_output(command, env={"PYTHONHASHSEED": seed}) for seed in "123"}
    assert len(outputs) == 1


async def test_scalar_is_inlined_and_frame_follows_prompt_under_its_name(chat, provider):
    turn = await chat.ask("Is {{df}} above {{n}}?", variables={"df": pd.DataFrame({"a": [1]}), "n": 3})

    assert provider.requests[0].last_text == (
        "Is `df` above 3?\n\n`df` (pandas DataFrame, 1 row × 1 column):\n```\ndtypes: a: int64\na\n1\n```"
    )
    assert turn.notes == ["Sent: df (pandas DataFrame, 1 row × 1 column); n (int)"]


async def test_figures_and_images_are_sent_as_png(chat, provider, protocol):
    axes = Figure().subplots()
    png = describe(axes).attachments[0].data

    class Drawable:
        def _repr_png_(self):
            return png

    variables = {
        "figure": axes.figure,
        "pil_image": Image.new("CMYK", (2, 2)),
        "drawable": Drawable(),
        "sdk_image": types.from_bytes(png, "image/png"),
    }

    await chat.ask("{{figure}} {{pil_image}} {{drawable}} {{sdk_image}}", variables=variables)

    assert str(provider.requests[0].body).count(PNG_BASE64_PREFIX) == 4


def test_axes_and_their_figure_give_same_image():
    axes = Figure().subplots()
    assert describe(axes).attachments[0].data == describe(axes.figure).attachments[0].data


def test_array_of_axes_attaches_their_figure_once():
    assert len(describe(Figure().subplots(1, 2)).attachments) == 1


def test_list_of_images_attaches_each_image():
    images = [Image.new("RGB", (width, 1)) for width in (1, 2)]
    assert len(describe(images).attachments) == 2
