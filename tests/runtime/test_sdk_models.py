"""`sdk_models`, which serves this package's providers to a plain SDK `Agent`."""

import threading

import aiohttp
import pytest
from google import antigravity as sdk

import agsdk_notebook
from agsdk_notebook.runtime.process import close_pipes
from tests.support.provider import MockError, MockReply, make_tool_call


async def test_sdk_agent_receives_tool_calls_deltas_and_errors_from_the_provider(provider, tmp_path):
    def add(a: int, b: int) -> int:
        return a + b

    resume_stream = threading.Event()
    provider.enqueue(
        make_tool_call("add", a=1, b=2), MockReply(["It is", resume_stream, " 3."], thoughts="Hmm."), MockError(401)
    )
    tokens = []
    async with agsdk_notebook.sdk_models() as models:
        config = sdk.LocalAgentConfig(models=models, tools=[add], save_dir=str(tmp_path), app_data_dir=str(tmp_path))
        async with sdk.Agent(config) as agent:
            response = await agent.chat("Add")
            async for token in response:
                tokens.append(token)
                resume_stream.set()
            thoughts = [thought async for thought in response.thoughts]
            with pytest.raises(sdk.types.AntigravityConnectionError, match="OPENAI_API_KEY"):
                await (await agent.chat("Again")).text()
    close_pipes(agent)
    assert tokens == ["It is", " 3."]
    assert thoughts == ["Hmm."]
    assert provider.requests[1].texts[0] == "Add"
    assert '"result": 3' in provider.requests[1].tool_results[0]


async def post_prompt(targets):
    """Send a request to the gateway as the SDK's runtime does, and return the response body."""
    endpoint = targets[0].endpoint
    url = f"{endpoint.base_url}/v1beta/models/{targets[0].name}:streamGenerateContent"
    body = {"sessionId": "1", "contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}
    async with aiohttp.request("POST", url, json=body, headers={"X-Goog-Api-Key": endpoint.api_key}) as response:
        return await response.text()


async def test_usage_of_gateway_requests_is_in_the_project_report(provider):
    async with agsdk_notebook.Chat() as chat, agsdk_notebook.sdk_models() as models:
        await post_prompt(models)
        await post_prompt(models)
    report = chat.usage_frame(project=True, by="chat,model")
    assert report[["chat", "model", "total_tokens"]].values.tolist() == [["sdk_models", "openai/gpt-4o", 240]]


async def test_gateway_request_is_rejected_once_the_calendar_budget_is_spent(provider, tmp_path):
    (tmp_path / "agsdk.toml").write_text('budget = "100/day"')
    async with agsdk_notebook.sdk_models() as models:
        await post_prompt(models)
        assert "The budget of 100 tokens/day is spent" in await post_prompt(models)
    assert len(provider.requests) == 1
