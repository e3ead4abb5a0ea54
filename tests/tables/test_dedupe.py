"""`chat.dedupe`: its groups, its links, and rows that fail."""

import pandas as pd
import polars as pl
import pytest

from agsdk_notebook import InputError
from tests.support.judges import create_match_judge, parse_rows
from tests.support.provider import MockError

pick_same_initial = create_match_judge(lambda row, other: row[0] == other[0])


@pytest.fixture(autouse=True)
def judge(provider):
    provider.default_reply = pick_same_initial


async def test_chain_of_links_forms_group_of_first_row(chat, provider):
    names = pd.Series(["Acme", "Bolt", "A. Widgets Inc", "A. Widgets Ltd"], index=list("wxyz"))
    turn = await chat.create_table_job("dedupe", [names], "The same company.").start(chat)

    assert list(turn.value) == ["group", "duplicate_of", "error"]
    assert turn.value.group.tolist() == ["w", "x", "w", "w"]
    assert turn.value.duplicate_of.dropna().to_dict() == {"y": "w", "z": "y"}
    assert turn.notes[-1] == "2 groups in 4 rows. The largest is group w, with 3 rows."
    assert turn.row_progress == (4, 4)


async def test_only_earlier_distinct_rows_are_offered_and_identical_rows_cost_no_request(chat, provider):
    result = await chat.dedupe(pl.Series(["Acme", "Acme", "Bolt", "Acme Ltd", "Bolt"]), "Same.")

    offered = {subject: sorted(rows.values()) for subject, rows in map(parse_rows, provider.requests)}
    assert offered == {"Bolt": ["Acme"], "Acme Ltd": ["Acme", "Bolt"]}
    assert len(provider.requests) == 2
    assert result.group.tolist() == [0, 0, 2, 0, 2]
    assert result.duplicate_of.dropna().to_dict() == {1: 0, 3: 0, 4: 2}


async def test_failed_and_empty_rows_have_error_and_no_group(chat, provider):
    provider.default_reply = lambda request: (
        MockError(400) if parse_rows(request)[0] == "Bolt" else pick_same_initial(request)
    )
    result = await chat.dedupe(["Acme", "Bolt", None, "Acme Ltd", None, "Bolt"], "Same.")

    assert result.group.dropna().to_dict() == {0: 0, 3: 0}
    assert result.error.dropna().index.tolist() == [1, 2, 4, 5]


@pytest.mark.parametrize("names", [[], ["Acme"], ["Acme", "Acme"]])
async def test_table_with_no_two_distinct_rows_needs_no_request(chat, provider, names):
    result = await chat.dedupe(names, "Same.")
    assert result.group.tolist() == [0] * len(names)
    assert provider.requests == []


async def test_duplicate_labels_are_rejected(chat):
    with pytest.raises(InputError, match="label 'a' is duplicated"):
        await chat.dedupe(pd.Series(["x", "y"], index=["a", "a"]), "Same.")
