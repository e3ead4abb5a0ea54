"""Parsing and rendering of `{{placeholder}}` templates."""

import json
from collections import defaultdict

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agsdk_notebook import InputError
from agsdk_notebook.template import Template

VARIABLES = {
    "x": 1,
    "filtered": pd.Series([10, 20], index=[5, 6]),
    "größe": 2,
    "_": "last",
    "Out": {3: "third"},
    "d": {"items": "data", "a b": "spaced", "list": [10, 20]},
    "counts": defaultdict(int),
    "df": pd.DataFrame({"name": ["ann"], "size": [7], 2020: [8]}),
    "pf": pl.DataFrame({"shape": [9]}),
    "array": np.array([[1, 2]]),
}


def render_template(text, variables=VARIABLES):
    template = Template(text)
    template.reject_malformed(variables)
    return template.render(lambda placeholder: str(placeholder.resolve(variables)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param("{{x}} {{ größe }} {{_}} {{Out[3]}}", "1 2 last third", id="variables"),
        pytest.param(
            """{{d.items}} {{d["a b"]}} {{d['a b']}} {{d.list.0}} {{d.list[-1]}}""",
            "data spaced spaced 10 20",
            id="keys and indices",
        ),
        pytest.param(
            "{{df.size[0]}} {{df.name[0]}} {{df.2020[0]}} {{df.shape}} {{pf.shape[0]}} {{array[0][1]}}",
            "7 ann 8 (1, 3) 9 2",
            id="columns and attributes",
        ),
    ],
)
def test_placeholder_is_replaced_by_value_at_its_path(text, expected):
    assert render_template(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param("`{{x}}` {{x}} ``a ` {{x}}`` ` {{x}}", "`{{x}}` 1 ``a ` {{x}}`` ` 1", id="code span"),
        pytest.param(
            "````\n```\n{{x}}\n````\r\n{{x}}\n  ~~~\n{{x}}",
            "````\n```\n{{x}}\n````\r\n1\n  ~~~\n{{x}}",
            id="code fence",
        ),
    ],
)
def test_placeholder_inside_code_is_not_expanded(text, expected):
    assert render_template(text) == expected


@pytest.mark.parametrize(
    "text", ['{"a": 1, "b": {"c": 2}}', "d = {}", '{{"a": 1}}', "{{}} {{ 1 }} {{ user | upper }} {x} $x \\n 5% ! ?"]
)
def test_text_without_placeholder_is_unchanged(text):
    assert render_template(text) == text


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("{{arary}}", "Did you mean 'array'"),
        ("{{df.nmae}}", "Did you mean 'name'"),
        ("{{df.head()}}", "nothing is called"),
        ("{{df.head}}", "nothing is called"),
        ("{{df[df.size > 1]}}", "nothing is called"),
        ("{{filtered[1]}}", "has no 1"),
        ("{{df.Order Date}}", r'name\["a b"\]'),
        ("{{x + 1}}", "nothing is called"),
        ("{{d.list[2]}}", "has no 2"),
    ],
)
def test_invalid_placeholder_raises_input_error(text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        render_template(text)


def test_missing_key_of_defaultdict_raises_and_is_not_inserted():
    with pytest.raises(InputError, match="has no 'new'"):
        render_template("{{counts.new}}")
    assert not VARIABLES["counts"]


@given(st.text("{}`x.\n ~[]0", max_size=40), st.booleans())
def test_rendering_placeholders_as_their_source_reproduces_text(text, expand_in_code):
    text = text.replace("{{ ", "{{").replace(" }}", "}}").replace("{{ ", "{").replace(" }}", "}")
    try:
        template = Template(text, expand_in_code=expand_in_code)
    except InputError:
        assert "[" in text
    else:
        assert template.render(str) == text


@given(st.text(st.characters(exclude_categories=["Cs"])))
def test_placeholder_inside_value_is_not_expanded(prefix):
    value = prefix + "{{v}}"
    assert render_template("<{{v}}>", {"v": value}) == f"<{value}>"


@given(
    st.lists(
        st.from_regex(r"[a-z][a-z-]{0,5}|items|keys", fullmatch=True, alphabet=st.characters(codec="ascii")),
        min_size=1,
        max_size=4,
    ),
    st.integers(),
)
def test_event_placeholder_resolves_keys_but_not_attributes(keys, value):
    event = {"body": json.loads("".join(f'{{"{key}":' for key in keys) + str(value) + "}" * len(keys))}
    path = ".".join(["body", *keys])

    key_placeholder, attribute_placeholder = Template("{{" + path + "}} {{" + path + ".real}}").placeholders

    assert key_placeholder.resolve_in_event(event) == value
    assert attribute_placeholder.resolve_in_event(event) is None
