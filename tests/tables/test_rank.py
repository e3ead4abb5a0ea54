"""`chat.rank`, and the rounds of lists from which it gets its order."""

import random

import pandas as pd
import polars as pl
import pytest

from agsdk_notebook import BudgetError, InputError, ModelError
from agsdk_notebook.providers import tokens
from agsdk_notebook.tables.ranking_rounds import plan_rounds
from tests.support.judges import create_rank_judge, parse_rows
from tests.support.provider import MockError

NUMBERS = random.Random(0).sample(range(100), 100)
order_descending = create_rank_judge(int)


@pytest.fixture(autouse=True)
def judge(provider):
    provider.default_reply = order_descending


@pytest.mark.parametrize(
    ("row_count", "top", "list_size"),
    [(2, 10, 2), (21, 10, 20), (1000, 10, 20), (300, 1, 20), (300, 25, 20), (150, 150, 20), (60, 5, 4), (15, 3, 2)],
)
def test_rounds_give_exact_top_with_consistent_judge(row_count, top, list_size):
    rng = random.Random(0)
    order = rng.sample(range(row_count), row_count)
    for ranking_round in plan_rounds(row_count, top, list_size):
        row_lists = ranking_round.create_lists(order, rng)
        assert len(row_lists) == ranking_round.list_count
        assert max(map(len, row_lists)) <= list_size
        order = ranking_round.apply_results(order, map(sorted, row_lists))

    assert order[:top] == list(range(row_count))[:top]


def test_top_ten_of_thousand_takes_at_most_110_requests():
    assert sum(ranking_round.list_count for ranking_round in plan_rounds(1000, 10, 20)) <= 110


async def test_result_has_labels_of_best_rows_with_their_rank(chat):
    numbers = pd.Series(NUMBERS, index=[f"row {number}" for number in NUMBERS])
    result = await chat.rank(numbers, "The largest.", top=3)
    assert list(result["rank"].items()) == [("row 99", 1), ("row 98", 2), ("row 97", 3)]


async def test_default_is_top_ten_and_rerun_replays(chat, provider):
    first = await chat.rank(pl.Series(NUMBERS), "The largest.")
    provider.requests.clear()
    second = await chat.rank(NUMBERS, "The largest.")

    assert first.index.tolist() == [NUMBERS.index(number) for number in range(99, 89, -1)]
    assert second.equals(first)
    assert provider.requests == []


@pytest.mark.parametrize("invalid_order", [[1, 2], [1, 2, 2], [0, 1, 2], [1, 2, 3, 3], [1, 2, 3, 4]])
async def test_reply_that_is_no_permutation_is_asked_again(chat, provider, invalid_order):
    provider.enqueue(f'{{"order": {invalid_order}}}')
    result = await chat.rank([5, 7, 6], "The largest.")

    assert "each id from 1 to 3 exactly once" in provider.requests[1].last_text
    assert result.index.tolist() == [1, 2, 0]


async def test_failed_list_fails_job_without_ranking_and_rerun_resumes(chat, provider):
    provider.enqueue(*[order_descending] * 15, MockError(400))
    with pytest.raises(ModelError) as error:
        await chat.rank(NUMBERS, "The largest.", concurrency=1)
    assert error.value.turn.value is None

    await chat.rank(NUMBERS, "The largest.")
    texts = [request.last_text for request in provider.requests]
    assert len(texts) == len(set(texts)) + 1


async def test_lists_shrink_to_fit_window(chat, provider):
    chat.use("openai/gpt-4o", context_window=3000)
    provider.default_reply = create_rank_judge(lambda row: row["number"])
    frame = pd.DataFrame({"number": range(20), "text": "word " * 200})

    assert (await chat.rank(frame, "The largest.", top=2)).index.tolist() == [19, 18]
    assert max(tokens.estimate_text_tokens(request.last_text) for request in provider.requests) < 3000


async def test_row_that_exceeds_window_fails_job_before_any_request(chat, provider):
    chat.use("openai/gpt-4o", context_window=3000)
    with pytest.raises(ModelError, match="Rows 1 and 0 have about"):
        await chat.rank(["a", "word " * 5000], "The best.")
    assert provider.requests == []


async def test_empty_rows_are_ranked_last_with_note(chat, provider):
    turn = await chat.create_table_job("rank", [[None, 1, 2]], "The largest.").start(chat)

    assert turn.value.index.tolist() == [2, 1, 0]
    assert "Ranked last" in turn.notes[0]
    assert all(len(parse_rows(request)[1]) == 2 for request in provider.requests)


@pytest.mark.parametrize("numbers", [[], [4]])
async def test_table_with_under_two_rows_needs_no_request(chat, provider, numbers):
    assert (await chat.rank(numbers, "The largest."))["rank"].tolist() == [1] * len(numbers)
    assert provider.requests == []


@pytest.mark.parametrize(
    ("table", "message"), [(pd.Series([1, 2], index=[0, 0]), "duplicated"), ([None, None], "all empty")]
)
async def test_invalid_table_is_rejected(chat, table, message):
    with pytest.raises(InputError, match=message):
        await chat.rank(table, "The largest.")


async def test_preview_counts_requests_of_all_unrecorded_rounds(chat, provider):
    before = await chat.create_table_job("rank", [NUMBERS], "The largest.").build_preview()
    await chat.rank(NUMBERS, "The largest.")
    after = await chat.create_table_job("rank", [NUMBERS], "The largest.").build_preview()

    assert f"100 rows, {len(provider.requests)} new requests" in before
    assert "100 rows, 0 new requests" in after


async def test_confirmation_counts_later_rounds_and_names_max_cost(chat, provider):
    with pytest.raises(BudgetError, match=r"1,\d{3} new requests.*add --max-cost"):
        await chat.rank(list(range(15_000)), "The largest.")
    assert provider.requests == []
