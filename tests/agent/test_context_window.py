"""Compaction, and prompts that exceed the model's context window."""

import pytest
from google.antigravity import LocalAgentConfig, types
from google.antigravity.hooks import hooks

from agsdk_notebook.errors import TooLongError
from tests.support.provider import MockError, MockReply


@pytest.fixture
def ollama_chat(chat, provider):
    """A chat that declares a larger context window than the 2,048 tokens that the Ollama server has loaded."""
    chat.use("ollama/qwen3", context_window=100_000)
    provider.ollama_context_length = 2048
    return chat


async def test_chat_that_exceeds_context_window_is_compacted(chat, provider, protocol):
    chat.use(chat.model, context_window=2000)
    provider.default_reply = lambda request: "THE SUMMARY" if "Summarise" in request.system_prompt else "noted"
    for index in range(8):
        await chat.ask(f"fact {index} " + "lorem ipsum " * 120)
    assert max(len("".join(request.texts)) for request in provider.requests) < 2000 * 4
    assert "THE SUMMARY" in provider.requests[-1].texts[0]
    assert "fact 0" not in "".join(provider.requests[-1].texts)
    history = chat.history
    assert set(history[history.type == "COMPACTION"].content) == {"THE SUMMARY"}
    assert history.compacted.iloc[0]
    assert not history.compacted.iloc[-1]
    assert chat.usage.total_tokens.sum() == 120 * len(provider.requests)


async def test_context_length_error_causes_compaction_and_retry(chat, provider):
    await chat.ask("first")
    provider.enqueue(MockError(400, "This model's maximum context length is 8192 tokens"), "summary", "answer")
    assert (await chat.ask("second")).text == "answer"
    assert "summary" in provider.requests[-1].texts[0]


async def test_config_token_threshold_causes_compaction_and_calls_hook(chat, provider):
    summaries = []
    hook = hooks.on_compaction(lambda step: summaries.append(step.content))
    chat.configure(LocalAgentConfig(hooks=[hook], compaction_config=types.CompactionConfig(token_threshold=100)))
    provider.enqueue("one", "the summary", "two")
    await chat.ask("first")
    await chat.ask("second")
    assert summaries == ["the summary"]


async def test_prompt_that_ollama_would_truncate_raises_before_any_request(ollama_chat, provider):
    with pytest.raises(TooLongError, match=r"context window of ollama/qwen3 is 2,048.*OLLAMA_CONTEXT_LENGTH"):
        await ollama_chat.ask("12,345.6 " * 400)
    assert provider.requests == []
    assert (await ollama_chat.ask("short")).text == "re: short"


async def test_reply_to_prompt_that_ollama_truncated_raises_too_long_error(ollama_chat, provider):
    provider.enqueue(MockReply("from half a prompt", usage=(2048, 5)))
    with pytest.raises(TooLongError):
        await ollama_chat.ask("dense")
    assert (await ollama_chat.ask("short")).text == "re: short"
