"""Parsing of the rate limit headers of OpenAI and Anthropic."""

import pytest

from agsdk_notebook.providers.rate_limit.quotas import QuotaSnapshot, parse_quota_headers


@pytest.mark.parametrize(
    ("name_template", "values", "expected_snapshots"),
    [
        pytest.param(
            "x-ratelimit-{}-tokens",
            {"limit": "9", "remaining": "3", "reset": "1m2.5s"},
            {"tokens": QuotaSnapshot(9, 3, 62.5)},
            id="reset in minutes and seconds",
        ),
        pytest.param(
            "x-ratelimit-{}-requests",
            {"limit": "9", "remaining": "3", "reset": "20ms"},
            {"requests": QuotaSnapshot(9, 3, 0.02)},
            id="reset in milliseconds",
        ),
        pytest.param(
            "anthropic-ratelimit-input-tokens-{}",
            {"limit": "9", "remaining": "3", "reset": "2027-01-04T12:00:07Z"},
            {"input": QuotaSnapshot(9, 3, 7)},
            id="reset timestamp relative to Date",
        ),
        pytest.param(
            "x-ratelimit-{}-tokens", {"limit": "-1", "remaining": "-1", "reset": "0"}, {}, id="negative limit"
        ),
        pytest.param("x-ratelimit-{}-tokens", {"limit": "many", "remaining": "0"}, {}, id="non-numeric limit"),
    ],
)
def test_parse_quota_headers_returns_snapshot_for_each_valid_quota(name_template, values, expected_snapshots):
    headers = {name_template.format(name): value for name, value in values.items()}
    headers["Date"] = "Mon, 04 Jan 2027 12:00:00 GMT"
    assert dict(parse_quota_headers(headers)) == expected_snapshots
