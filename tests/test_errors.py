"""The guarantee that an error's scope never depends on the user's data, whatever the provider quotes of it."""

import json
import random

import pytest

from agsdk_notebook import ModelError
from agsdk_notebook.errors import ErrorScope
from agsdk_notebook.providers.sender import HEALTH_CHECK_PROMPT
from tests.support.provider import MockError, make_sse_response
from tests.support.waiting import wait_until_async

MISLEADING_PHRASES = [
    "spending limit",
    "insufficient_quota",
    "API key not valid",
    "API_KEY_INVALID",
    "Responses API",
    "temperature",
    "json_schema",
    "requests per day",
    "anthropic-workspace-id",
    "rate limit",
    "overloaded",
    "flagged",
    "in_flight_budget_exhausted",
    '{"error": {"code": "insufficient_quota"}}',
]


def draw_rows(rng, count):
    return [f"{index} {' '.join(rng.sample(MISLEADING_PHRASES, rng.randint(1, 2)))}" for index in range(count)]


def make_quoting_error(rng, status, text):
    """Return an error that quotes `text`, in one of the forms that servers use."""
    return rng.choice(
        [
            MockError(status, text),
            MockError(status, body=f"<p>{text}</p>"),
            MockError(status, body=json.dumps({"detail": [{"msg": "Rejected", "input": text}]})),
            make_sse_response({"error": {"code": status, "message": text}}),
        ]
    )


@pytest.mark.parametrize("seed", range(6))
async def test_only_rejected_rows_fail_whatever_errors_quote(chat, provider, seed):
    rng = random.Random(seed)
    rows = draw_rows(rng, 40)
    rejected_rows = rng.sample(rows, 15)
    errors = {row: make_quoting_error(rng, rng.choice([400, 403, 422]), row) for row in rejected_rows}
    transient_errors = {row: make_quoting_error(rng, rng.choice([429, 503]), row) for row in rng.sample(rows, 6)}
    provider.default_reply = lambda request: (
        transient_errors.pop(request.last_text, None) or errors.get(request.last_text, "ok")
    )
    chat.use(chat.model, temperature=0.5)

    result = await chat.each(rows, "{{row}}", concurrency=rng.choice([1, 8]))

    assert result.error.notna().tolist() == [row in rejected_rows for row in rows]
    assert {request.last_text for request in provider.requests} == {*rows, HEALTH_CHECK_PROMPT}


@pytest.mark.parametrize("seed", range(6))
async def test_systemic_error_aborts_job_at_first_row_whatever_it_quotes(chat, provider, seed):
    rng = random.Random(seed)
    causes = [(401, ""), (402, ""), (403, ""), (404, ""), (400, "Your credit balance is too low"), (429, "Daily quota")]
    status, message = causes[seed]
    provider.default_reply = lambda request: make_quoting_error(rng, status, f"{message} {request.last_text}")

    with pytest.raises(ModelError) as error_info:
        await chat.each(draw_rows(rng, 40), "{{row}}")

    assert error_info.value.scope is ErrorScope.SYSTEMIC
    assert len(provider.requests) <= 2


async def test_event_whose_error_quotes_it_fails_without_blocking_later_events(session, provider):
    provider.enqueue(MockError(400, "Bad input: spending limit"))
    trigger = await session.triggers.every("t", "1h", "Go", fresh=True)
    trigger.inbox.enqueue({})
    trigger.inbox.enqueue({})
    await wait_until_async(lambda: trigger.inbox.state.run_count == 2)
    assert session.triggers.runs().status.tolist() == ["failed", "done"]
