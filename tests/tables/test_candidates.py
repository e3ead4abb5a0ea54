"""The candidate search of `--match` and `--dedupe`."""

import json
import random
import threading

import numpy as np
import pytest

from agsdk_notebook import InputError, StoppedError
from agsdk_notebook.tables.candidates import find_neighbors
from tests.support.waiting import wait_until_async


async def find_positions(corpus, queries, count, embed=None):
    query_jsons = None if queries is None else list(map(json.dumps, queries))
    all_neighbors = await find_neighbors(list(map(json.dumps, corpus)), query_jsons, count, embed, lambda status: None)
    return [neighbors.positions for neighbors in all_neighbors]


@pytest.mark.parametrize(
    ("query", "expected"),
    [("CAFE ZURICH", "Café Zürich"), ("молоко", "Молоко 1 л"), ("手机苹果", "苹果手机"), ("ＳＯＮＹ", "Sony")],  # noqa: RUF001
)
async def test_nearest_row_is_found_in_any_script(query, expected):
    corpus = ["cable", "华为电脑", "Хлеб", expected]
    assert await find_positions(corpus, [query], 1) == [[3]]


async def test_column_names_do_not_count_as_text():
    assert await find_positions([{"lamp": "desk"}, {"name": "lamp"}], [{"lamp": "lamp"}], 1) == [[1]]


async def test_ties_are_broken_by_position():
    corpus = ["other", *["red lamp", "lamp red"] * 100, "lamp"]
    assert await find_positions(corpus, ["lamp", "zzz"], 4) == [[201, 1, 2, 3], [0, 1, 2, 3]]


async def test_search_in_blocks_equals_whole_matrix_of_earlier_rows():
    vectors = np.random.default_rng(0).normal(size=(1100, 8))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    expected = [np.argsort(-row[:position])[:3].tolist() for position, row in enumerate(vectors @ vectors.T)]

    assert await find_positions(range(1100), None, 3, lambda texts: vectors[list(map(int, texts))]) == expected


async def test_similarity_does_not_depend_on_order_of_summation():
    rng = random.Random(0)
    components = [rng.random() for _ in range(300)]
    vectors = [rng.sample(components, 300) for _ in range(50)] + [[1] * 300]

    assert await find_positions(range(50), [50], 50, lambda texts: vectors) == [list(range(50))]


async def test_embed_function_may_be_async():
    async def embed(texts):
        return [[text in ("car", "automobile"), text == "cart"] for text in texts]

    assert await find_positions(["cart", "automobile"], ["car"], 1, embed) == [[1]]


@pytest.mark.parametrize(
    ("embed", "message"),
    [
        (lambda texts: [[1, 2]], r"list of 2 texts, it returned the shape \(1, 2\)"),
        (lambda texts: [[1], [1, 2]], "all of the same length"),
        (lambda texts: [[1], [np.nan]], "finite numbers"),
        (lambda texts: None, "returned NoneType"),
        (lambda texts: {}["key"], "raised KeyError"),
    ],
)
async def test_invalid_embed_function_raises_input_error(embed, message):
    with pytest.raises(InputError, match=message):
        await find_positions(["a"], ["b"], 1, embed)


async def test_stop_ends_search_while_step_is_running(chat, provider):
    batches = []
    may_return = threading.Event()

    def embed(texts):
        batches.append(texts)
        may_return.wait()

    run = chat.create_table_job("dedupe", [list(range(3000))], "Same.", embed=embed).start(chat)
    await wait_until_async(lambda: batches)
    run.stop()
    try:
        with pytest.raises(StoppedError):
            await run
    finally:
        may_return.set()

    assert len(batches) == 1
    assert run.turn.value.error.notna().all()
