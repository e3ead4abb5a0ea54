"""The values of `--schema` and `--each`."""

from pathlib import Path
from typing import Literal

import pydantic
import pytest

from agsdk_notebook import InputError, Quote
from agsdk_notebook.magics.variables import resolve_each_table, resolve_schema


class Item(pydantic.BaseModel):
    name: str


VARIABLES = {"Item": Item, "schemas": {"a/b": Item}, "models": [Item], "nothing": None}


@pytest.mark.parametrize(
    ("expression", "expected_type"),
    [
        ("list[Item]", list[Item]),
        ('Literal["a", "b", -1]', Literal["a", "b", -1]),
        ("dict[str, Item | None]", dict[str, Item | None]),
        ("tuple[Quote, ...]", tuple[Quote, ...]),
        ('list[schemas["a/b"]]', list[Item]),
        ("models.0", Item),
    ],
)
def test_schema_expression_resolves_to_type(expression, expected_type):
    assert resolve_schema(VARIABLES, expression) == expected_type


@pytest.mark.parametrize(
    ("expression", "expected_message"),
    [
        ("list[print(1)]", "nothing is called"),
        ('list["print(1)"]', "only in Literal"),
        ("list[Itme]", "Did you mean 'Item'"),
        ("int[str]", "not a valid type"),
        ("list[Item", "--schema"),
        ("nothing", "is None"),
    ],
)
def test_invalid_schema_expression_is_rejected(expression, expected_message):
    with pytest.raises(InputError, match=expected_message):
        resolve_schema(VARIABLES, expression)


@pytest.mark.parametrize(
    ("argument", "expected_table"), [("models/", Path("models")), ("*.pdf", Path("*.pdf")), ('schemas["a/b"]', Item)]
)
def test_each_argument_is_path_only_with_slash_or_asterisk(argument, expected_table):
    assert resolve_each_table(VARIABLES, argument) == expected_table


def test_bare_directory_name_is_rejected_with_remedy():
    Path("docs").mkdir()
    with pytest.raises(InputError, match="write --each docs/"):
        resolve_each_table(VARIABLES, "docs")
