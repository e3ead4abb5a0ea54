"""The resending of a request without an optional feature that the server rejects."""

from tests.support.provider import MockError
from tests.support.tools import Sum

VALID_ANSWER = '{"total": 2}'


def has_schema(request):
    return "response_format" in request.body


async def test_error_that_quotes_feature_name_keeps_feature_for_other_rows(chat, provider):
    provider.default_reply = lambda request: (
        MockError(400, "Bad input: json_schema") if "poison" in request.last_text else VALID_ANSWER
    )
    result = await chat.each(["poison", "a", "b"], "{{row}}", schema=Sum)
    assert result.error.notna().tolist() == [True, False, False]
    assert list(map(has_schema, provider.requests)) == [True, False, True, True]


async def test_rejected_schema_is_omitted_from_later_rows(chat, provider):
    provider.default_reply = lambda request: (
        MockError(400, "Schema is too complex.") if has_schema(request) else VALID_ANSWER
    )
    result = await chat.each(["a", "b", "c"], "{{row}}", schema=Sum)
    assert result.error.count() == 0
    assert list(map(has_schema, provider.requests)) == [True, False, False, False]
