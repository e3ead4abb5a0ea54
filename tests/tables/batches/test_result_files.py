"""Malformed lines in a batch's result file, and truncated downloads of it."""

import json
import random
from collections import Counter
from dataclasses import replace

import pytest

from agsdk_notebook import ModelError
from tests.support.batch_jobs import (
    PROMPT,
    count_requests_by_row,
    list_expected_answers,
    list_open_batches,
    submit_and_stop,
)
from tests.support.batches import BATCH_MODELS
from tests.support.provider import MockError

ROWS = list(range(6))
#: Each function takes a line of a result file, with its newline, and returns a malformed one.
LINE_EDITS = {
    "invalid JSON": lambda line: line[:40] + b"\n",
    "invalid UTF-8": lambda line: b'{"\xff' + line,
    "array": lambda line: b"[" + line.strip() + b"]\n",
    "missing id": lambda line: line.replace(b'"custom_id"', b'"x"').replace(b'"key"', b'"x"'),
    "unknown id": lambda line: line.replace(b"agsdk-", b"other-"),
}


def edit_result_file(provider, edit_lines):
    """Replace the lines of the first batch's result file, whose last row comes first, before the file is read."""
    original_files = {}

    def edit_once(operation, timing):
        file_id = provider.batches[0].output_file if operation == "download" else None
        if file_id and not original_files:
            original_files[file_id] = provider.files[file_id]
            provider.files[file_id] = b"".join(edit_lines(provider.files[file_id].splitlines(keepends=True)))

    provider.intercept = edit_once
    return original_files


async def check_resubmitted_rows(chat, provider, resubmitted_rows, rows=ROWS):
    frame = await chat.each(rows, PROMPT, batch=True)
    assert list(frame.answer) == list_expected_answers(rows)
    assert count_requests_by_row(provider) == Counter([*rows, *resubmitted_rows])


@pytest.mark.parametrize("edit_name", LINE_EDITS)
async def test_row_of_a_malformed_line_is_resubmitted_alone(chat, provider, service, edit_name):
    edit_result_file(provider, lambda lines: [*lines[:2], LINE_EDITS[edit_name](lines[2]), *lines[3:]])
    await check_resubmitted_rows(chat, provider, [3])


@pytest.mark.parametrize("rows", [[0], ROWS])
async def test_row_of_a_malformed_last_line_without_a_newline_is_resubmitted_alone(chat, provider, service, rows):
    edit_result_file(provider, lambda lines: [*lines[:-1], lines[-1][:40]])
    await check_resubmitted_rows(chat, provider, [0], rows)


async def test_rows_of_two_joined_lines_are_resubmitted(chat, provider):
    edit_result_file(provider, lambda lines: [lines[0].strip(), *lines[1:]])
    await check_resubmitted_rows(chat, provider, [4, 5])


async def test_row_of_a_malformed_line_counts_toward_the_budget(session, chat, provider):
    chat.budget = "$1/day"
    edit_result_file(provider, lambda lines: [b"{\n", *lines[1:]])
    frame = await chat.each(ROWS, PROMPT, batch=True)
    (budget,) = session.workspace.calendar_budgets.active
    budget.refresh()
    assert budget.spent > frame.attrs["cost_usd"]


def list_json_paths(value):
    """Return the keys and indexes that lead to each value inside `value`."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [(key, *path) for key, item in items for path in [(), *list_json_paths(item)]]


@pytest.mark.parametrize("protocol", BATCH_MODELS)
async def test_values_of_the_wrong_type_affect_no_other_row(chat, provider, protocol):
    rng = random.Random(protocol)

    def replace_random_value(line):
        parent = result = json.loads(line)
        *keys, last_key = rng.choice(list_json_paths(result))
        for key in keys:
            parent = parent[key]
        parent[last_key] = rng.choice([None, True, -1, 1.5, "x", [], [1], [{}], {}, {"x": 1}])
        return json.dumps(result).encode() + b"\n"

    chat.use(BATCH_MODELS[protocol], **({"api": "responses"} if protocol == "responses" else {}))
    edit_result_file(provider, lambda lines: [*map(replace_random_value, lines[:-6]), *lines[-6:]])
    provider.enqueue(*list_expected_answers(ROWS), *[MockError(500)] * 50)
    frame = await chat.each(list(range(400)), PROMPT, batch=True, max_cost="$100")
    assert list(frame.answer[:6]) == list_expected_answers(ROWS)
    assert [count_requests_by_row(provider)[row] for row in ROWS] == [1] * 6


@pytest.mark.parametrize(
    ("truncate_lines", "download_count"),
    [(lambda lines: [*lines[:2], lines[2][:40]], 5), (lambda lines: lines[:3], 5), (lambda lines: lines[:-1], 1)],
    ids=["inside a line", "after a line", "before the last line"],
)
async def test_truncated_download_is_repeated(chat, provider, service, truncate_lines, download_count):
    original_files = edit_result_file(provider, truncate_lines)
    truncate_file = provider.intercept
    downloads = []

    def restore_file(operation, timing):
        truncate_file(operation, timing)
        if (operation, timing) == ("download", "after"):
            downloads.append(operation)
        if len(downloads) == download_count and operation == "download":
            provider.files.update(original_files)

    provider.intercept = restore_file
    await check_resubmitted_rows(chat, provider, [])


async def test_file_that_stays_truncated_is_collected_only_after_a_cancellation(session, chat, provider):
    resources = session.workspace.resources
    retry_limits = replace(resources.retry_limits, outage_timeout_seconds=0)
    session.workspace.resources = replace(resources, retry_limits=retry_limits)
    edit_result_file(provider, lambda lines: lines[:3])
    with pytest.raises(ModelError, match=r"are incomplete: 3 of 6 .*%agent batches cancel"):
        await chat.each(ROWS, PROMPT, batch=True)
    assert len(list_open_batches(session)) == 1
    await session.cancel_batch(provider.batches[0].id)
    await check_resubmitted_rows(chat, provider, [0, 1, 2])


async def test_download_without_any_result_is_not_collected(session, chat, provider):
    await submit_and_stop(chat, provider, ROWS)
    provider.is_paused = False
    edit_result_file(provider, lambda lines: [b"<p>Sign in</p>\n"] * 10)
    assert "are incomplete" in (await session.batches()).error[0]


@pytest.mark.parametrize("edit_name", ["invalid JSON", "unknown id"])
async def test_batch_without_a_name_is_identified_despite_a_malformed_first_line(chat, provider, edit_name):
    chat.use(BATCH_MODELS["messages"])
    edit_result_file(provider, lambda lines: [LINE_EDITS[edit_name](lines[0]), *lines[1:]])
    edit_file = provider.intercept
    faults = {("create", "after"): "drop"}
    provider.intercept = lambda *step: faults.pop(step, None) or edit_file(*step)
    await check_resubmitted_rows(chat, provider, [5])
