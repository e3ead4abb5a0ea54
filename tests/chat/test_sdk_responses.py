"""`show`, `history_frame` and `usage_frame` applied to a plain SDK `Agent`."""

from google import antigravity as sdk

import agsdk_notebook
from agsdk_notebook.runtime.process import close_pipes
from tests.support.provider import MockReply


async def test_show_and_frame_functions_accept_a_plain_sdk_agent(provider, tmp_path, capsys):
    endpoint = sdk.types.GeminiAPIEndpoint(base_url=provider.url, api_key="none")
    targets = [
        sdk.types.ModelTarget(name="m", types=[model_type], endpoint=endpoint) for model_type in sdk.types.ModelType
    ]
    config = sdk.LocalAgentConfig(models=targets, save_dir=str(tmp_path), app_data_dir=str(tmp_path))
    provider.enqueue(MockReply(["a", "b", "c"], thoughts="Hmm.", deltas_per_second=20), "two")
    async with sdk.Agent(config) as agent:
        turn = await agsdk_notebook.show(await agent.chat("one"))
        await (await agent.chat("again")).text()
        history = agsdk_notebook.history_frame(agent.conversation)
        usage = agsdk_notebook.usage_frame(agent.conversation)
    close_pipes(agent)
    assert turn.text == "abc"
    assert turn.thoughts == "Hmm."
    assert turn.usage.total_tokens == 125
    assert capsys.readouterr().out == "abc\n"
    assert history[["turn", "content"]].values.tolist() == [[1, "one"], [1, "abc"], [2, "again"], [2, "two"]]
    assert usage.total_tokens.tolist() == [125, 120]
