"""The `inspect` tool and the variable summary never run a lazy table's query or a descriptor."""

import collections
import dataclasses
import logging
import types

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

from agsdk_notebook.agent.tool import ToolFailure
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.notebook.tools.read_notebook import NotebookReader
from agsdk_notebook.turn import Turn
from agsdk_notebook.values.describe import describe_value
from agsdk_notebook.values.lazy_tables import replace_lazy_tables
from agsdk_notebook.values.render_context import RenderContext
from agsdk_notebook.values.variable_summary import summarize_variables

EXPECTED_COLUMNS = "{'n': 'BIGINT'}"


@pytest.fixture
def relation():
    """Yield a relation that records each run of its query, and assert afterwards that it never ran."""
    calls = []

    def record_call(number):
        calls.append(number)
        return True

    with duckdb.connect() as connection:
        connection.create_function("record_call", record_call, ["BIGINT"], "BOOLEAN", side_effects=True)
        relation = connection.sql("select n from range(1) as numbers(n) where record_call(n)")
        yield relation
        assert calls == []
        relation.fetchall()
        assert calls == [0]


@pytest.fixture
def inspect_variable(tmp_path):
    workspace = Workspace(tmp_path)

    def inspect(name, **variables):
        shell = types.SimpleNamespace(user_ns=variables, user_ns_hidden={})
        context = types.SimpleNamespace(turn=Turn(""))
        return NotebookReader(workspace, None, types.SimpleNamespace(shell=shell)).inspect(context, name).text

    yield inspect
    workspace.store.close()


@dataclasses.dataclass
class Record:
    table: object


class Wrapper:
    def __init__(self, table):
        self.table = table

    def __repr__(self):
        return f"Wrapper({self.table!r})"


def create_cyclic_list(table):
    items = [table]
    items.append(items)
    return items


def create_object_array(table):
    array = np.empty(1, dtype=object)
    array[0] = table
    return array


CONTAINER_FACTORIES = {
    "bare": lambda table: table,
    "nested": lambda table: {"tables": [(1, table)]},
    "deque": lambda table: collections.deque([table]),
    "dict_values": lambda table: {"a": table}.values(),
    "dataclass": Record,
    "namedtuple": collections.namedtuple("Pair", "table"),
}


@pytest.mark.parametrize(
    "wrap", [*CONTAINER_FACTORIES.values(), create_cyclic_list, lambda table: types.SimpleNamespace(table=table)]
)
def test_inspect_returns_columns_of_relation_without_running_it(inspect_variable, relation, wrap):
    assert EXPECTED_COLUMNS in inspect_variable("value", value=wrap(relation))


@pytest.mark.parametrize("wrap", [Wrapper, create_object_array, lambda table: pd.Series({"a": Wrapper(table)})])
def test_inspect_skips_repr_of_object_that_holds_relation(inspect_variable, relation, wrap):
    assert "holds a lazy table" in inspect_variable("value", value=wrap(relation))


def test_inspect_resolves_relation_by_attribute(inspect_variable, relation):
    assert EXPECTED_COLUMNS in inspect_variable("value.table", value=Wrapper(relation))


@pytest.mark.parametrize("name", ["value.n", "value[0]", "value.shape"])
def test_inspect_refuses_attributes_and_items_of_relation(inspect_variable, relation, name):
    with pytest.raises(ToolFailure, match="run"):
        inspect_variable(name, value=relation)


def test_inspect_refuses_attribute_that_a_descriptor_would_load(inspect_variable):
    class Relationship:
        def __get__(self, instance, owner):
            return "loaded"

    class Order:
        customer = Relationship()

    with pytest.raises(ToolFailure, match="would run code"):
        inspect_variable("order.customer", order=Order())


def test_variable_summary_lists_columns_of_relation_without_running_it(relation):
    assert summarize_variables(["orders"], {"orders": relation}, 3000, RenderContext("outline", str)).endswith(
        f"not collected; columns {EXPECTED_COLUMNS}"
    )


@pytest.mark.parametrize("wrap", CONTAINER_FACTORIES.values(), ids=CONTAINER_FACTORIES)
def test_inspect_describes_polars_lazy_frame_like_a_placeholder(inspect_variable, wrap):
    value = wrap(pl.LazyFrame({"n": [1]}))
    expected = describe_value("value", value, str)
    assert inspect_variable("value", value=value) == f"{expected.title}:\n{expected.text}"


@pytest.mark.parametrize("value", [{"a": [1]}, pd.DataFrame({"a": ["x"]}), Wrapper(logging.getLogger()), Wrapper])
def test_value_without_lazy_table_is_not_replaced(value):
    assert replace_lazy_tables(value, RenderContext("value", str)) is value
