"""Mapping of HTTP errors and stream errors to messages and retries."""

import json

import pytest

from agsdk_notebook import ModelError
from agsdk_notebook.errors import ErrorScope
from agsdk_notebook.providers import error_mapping
from tests.support.provider import MockError, MockReply, make_sse_response
from tests.support.tools import add

DAILY_QUOTA_ERROR = {
    "message": "Over quota. " * 40,
    "details": [{"violations": [{"quotaId": "RequestsPerDayPerProject"}]}],
}


@pytest.mark.parametrize(
    ("status", "error_body", "error_pattern"),
    [
        (400, {"message": "Provider error", "metadata": {"raw": '{"error": {"message": "Odd tool"}}'}}, "Odd tool"),
        (429, DAILY_QUOTA_ERROR, "RequestsPerDayPerProject.*daily quota is exhausted"),
        (429, {"message": "No", "code": "insufficient_quota"}, "credit"),
    ],
    ids=["upstream error", "daily quota", "no credit"],
)
async def test_permanent_error_reports_cause_and_is_not_retried(chat, provider, status, error_body, error_pattern):
    provider.default_reply = MockError(status, body=json.dumps({"error": error_body}))
    with pytest.raises(ModelError, match=error_pattern):
        await chat.ask("Hi")
    assert len(provider.requests) == 1


async def test_403_for_one_prompt_reports_moderation(chat, provider):
    error_body = {"message": "Your input was flagged", "metadata": {"reasons": ["violence"]}}
    provider.enqueue(MockError(403, body=json.dumps({"error": error_body})))
    with pytest.raises(ModelError, match=r"violence.*Rephrase") as error_info:
        await chat.ask("Hi")
    assert error_info.value.scope is ErrorScope.REQUEST


async def test_missing_workspace_error_suggests_header_flag(chat, provider):
    provider.default_reply = MockError(400, "anthropic-workspace-id is required")
    with pytest.raises(ModelError, match="--header anthropic-workspace-id="):
        await chat.ask("Hi")


async def test_overload_error_as_first_stream_event_is_retried(chat, provider, protocol):
    provider.enqueue(MockReply(finish_reason="error"))
    turn = await chat.ask("Hi")
    assert turn.text == "re: Hi"


@pytest.mark.parametrize("model", ["openai/gpt-6-luna", "openai/gpt-5.5-pro"])
async def test_error_for_model_that_requires_responses_api_suggests_api_flag(chat, provider, model):
    chat.tools.add(add)
    with pytest.raises(ModelError, match=r"v1/responses.*add --api responses"):
        await chat.ask("Hi", model=model)
    provider.validation_errors.clear()


@pytest.mark.parametrize(
    ("headers", "body", "expected_seconds"),
    [
        pytest.param({"Retry-After": "7"}, "", 7, id="seconds"),
        pytest.param({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, "", 0, id="past date"),
        pytest.param({}, '{"retryDelay": "12.5s"}', 12.5, id="gemini body"),
        pytest.param({"Retry-After": "soon"}, "", None, id="malformed"),
    ],
)
def test_parse_retry_after_returns_delay_in_seconds(headers, body, expected_seconds):
    assert error_mapping.parse_retry_after(headers, body) == expected_seconds


def test_parse_retry_after_prefers_milliseconds_header():
    assert error_mapping.parse_retry_after({"Retry-After": "2", "Retry-After-Ms": "1500"}, "") == 1.5


async def test_retry_after_beyond_year_9999_raises_model_error_without_retry(chat, provider):
    provider.default_reply = MockError(429, headers={"Retry-After": "Fri, 01 Jan 99999 00:00:00 GMT"})
    with pytest.raises(ModelError, match="asks to retry after"):
        await chat.ask("Hi")
    assert len(provider.requests) == 1


@pytest.mark.parametrize(
    ("status", "error_body", "expected_request_count"),
    [
        (429, {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}, 1),
        (429, {"code": "credit_balance_exhausted"}, 1),
        (429, {"code": "project_spend_limit_exceeded"}, 1),
        (429, {"code": "1113"}, 1),
        (400, {"type": "invalid_request_error", "message": "You have reached your specified API usage limits."}, 2),
        (429, {"status": "RESOURCE_EXHAUSTED", "message": "Your prepayment credits are depleted."}, 2),
    ],
)
async def test_no_credit_is_systemic_and_needs_health_check_only_without_error_code(
    chat, provider, status, error_body, expected_request_count
):
    provider.default_reply = MockError(status, body=json.dumps({"error": error_body}))
    with pytest.raises(ModelError, match="Check the account's credit") as error_info:
        await chat.ask("Hi")
    assert error_info.value.scope is ErrorScope.SYSTEMIC
    assert [request.last_text for request in provider.requests] == ["Hi", "Reply with OK."][:expected_request_count]


async def test_exhausted_in_flight_budget_is_retried(chat, provider):
    error_body = {"code": 402, "metadata": {"reason": "in_flight_budget_exhausted"}}
    provider.enqueue(MockError(402, body=json.dumps({"error": error_body})))
    turn = await chat.ask("Hi")
    assert turn.text == "re: Hi"


@pytest.mark.parametrize(
    ("event", "expected_status"),
    [
        ({"type": "too_many_requests", "code": "no_capacity"}, 429),
        ({"type": "timeout_error"}, 504),
        ({"type": "unheard_of", "message": "invalid state"}, 500),
        ({"type": "invalid_request_error", "message": "Bad row: rate limit, overloaded"}, 400),
        ({"code": 400, "message": "unavailable"}, 400),
        ({"message": "The prompt exceeds the context length"}, 400),
    ],
)
async def test_error_event_gets_status_from_its_codes(chat, provider, event, expected_status):
    provider.default_reply = make_sse_response({"error": event})
    with pytest.raises(ModelError) as error_info:
        await chat.ask("Hi")
    assert error_info.value.status == expected_status
    assert error_info.value.retryable == (expected_status != 400)


async def test_error_event_uses_retry_after_header_of_its_response(chat, provider):
    provider.default_reply = make_sse_response({"error": {"code": "rate_limit_exceeded"}})
    provider.default_reply.headers = {"Retry-After": "3600"}
    with pytest.raises(ModelError, match="retry after 3,600 s"):
        await chat.ask("Hi")
