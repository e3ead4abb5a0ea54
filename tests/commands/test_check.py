"""The `agsdk check` command."""

from pathlib import Path

import pytest

from tests.support.kernels import run_cli
from tests.support.provider import MODELS_BY_PROTOCOL, MockError, MockReply, make_tool_call


@pytest.mark.slow
@pytest.mark.compatibility
def test_check_reports_each_status_provider_error_and_total_cost_without_creating_store(provider):
    provider.enqueue(
        "Hello",
        MockReply("No", "13 times 17"),
        make_tool_call("stock", product="lamp"),
        "4,217",
        MockError(400, "No pictures"),
        '{"city": "Paris"}',
    )

    process = run_cli("check", MODELS_BY_PROTOCOL["messages"])

    lines_by_name = {line.split()[0]: line for line in process.stdout.splitlines() if line}
    statuses = [lines_by_name[name].split()[1] for name in ("text", "thoughts", "tool", "image", "schema")]
    assert statuses == ["ok", "ok", "ok", "failed", "ok"]
    assert process.returncode == 1
    assert "No pictures" in lines_by_name["image"]
    assert "$0.0" in lines_by_name["all"]
    assert not Path(".agsdk").exists()


@pytest.mark.slow
@pytest.mark.compatibility
def test_check_sends_params_with_every_request(provider):
    run_cli("check", "openai/qwen3", "--base-url", provider.url, "--param", "top_p=0.5")

    assert {request.body["top_p"] for request in provider.requests} == {0.5}
