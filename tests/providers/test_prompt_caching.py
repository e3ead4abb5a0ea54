"""Claude's prompt cache: cache breakpoints, stable request prefixes, and the cost of cached tokens."""

import itertools
import json

import pytest

from agsdk_notebook.providers import prices
from agsdk_notebook.usage import Usage
from tests.support.provider import MODELS_BY_PROTOCOL, MockReply
from tests.support.tools import add


@pytest.mark.slow
async def test_long_chat_reads_previous_request_from_cache_at_discounted_price(chat, provider):
    def make_reply(request):
        tool_calls = [("add", {"a": 1})] if request.last_text.startswith("Call") else []
        return MockReply("Noted.", "Hmm.", tool_calls, usage=(None, 20))

    chat.use(MODELS_BY_PROTOCOL["messages"])
    chat.tools.add(add)
    provider.default_reply = make_reply
    for index in range(40):
        command = "Call " if index % 5 == 0 else ""
        await chat.ask(command + "{{notes}} " + "word " * 900, variables={"notes": "note " * 99})

    prefixes = [request.codec.get_prefix_blocks() for request in provider.requests]
    assert all(later[: len(earlier)] == earlier for earlier, later in itertools.pairwise(prefixes))
    assert all(request.codec.cache_token_counts[0] for request in provider.requests[1:])
    usage = chat.transcript.billed_turns[-1].usage
    assert usage.prompt_tokens == usage.cached_tokens + usage.cache_write_tokens
    input_token_price = prices.calculate_cost(chat.model, Usage(1))
    # Relative to an input token, a cache read costs 0.1, a cache write 1.25, and each of the 25 output tokens 5.
    equivalent_input_tokens = usage.cached_tokens * 0.1 + usage.cache_write_tokens * 1.25 + 25 * 5
    assert usage.cost_usd == pytest.approx(equivalent_input_tokens * input_token_price)


@pytest.mark.parametrize("model", ["openrouter/anthropic/claude-sonnet-5", MODELS_BY_PROTOCOL["messages"]])
async def test_cache_breakpoint_is_sent_for_chat_turn_but_not_for_table_row(chat, provider, model):
    chat.use(model, base_url=provider.url)
    await chat.ask("Hi")
    await chat.each([1], "{{row}}")
    turn_request, row_request = provider.requests
    assert "cache_control" in json.dumps(turn_request.body)
    assert "cache_control" not in json.dumps(row_request.body)
