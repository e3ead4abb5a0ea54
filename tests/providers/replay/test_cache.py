"""The replay cache in the store: hits, misses, `again`, and which turns are cached."""

import pydantic
import pytest

from agsdk_notebook import BudgetError, ModelError
from tests.support.cells import ask_in_cell, enter_cell
from tests.support.provider import MockError, MockReply, make_tool_call


@pytest.fixture(autouse=True)
def use_numbered_replies(provider):
    provider.default_reply = lambda request: f"answer {len(provider.requests)}"


@pytest.fixture
def chat_with_tool(session, chat):
    """Return a chat with the tool `pay`, which returns "paid"."""
    session.workspace.variables["pay"] = lambda: "paid"
    chat.tools.add("pay")
    return chat


async def test_run_all_replays_replies_reruns_tools_and_restores_context(open_session, provider, protocol):
    calls = []

    def get_price():
        calls.append(1)
        return 5

    provider.enqueue(MockReply("first", thoughts="hmm"), make_tool_call("get_price"), "five")
    for _ in range(2):
        chat = open_session().current_chat
        chat.tools.add(get_price)
        turns = [await ask_in_cell(chat, "a", "one"), await ask_in_cell(chat, "b", "two")]

    assert [turn.text for turn in turns] == ["first", "five"]
    assert turns[0].thoughts == "hmm"
    assert len(provider.requests) == 3
    assert len(calls) == 2
    assert chat.usage.total_tokens.tolist() == [0, 0]
    assert chat.usage.replayed_tokens.tolist() == [125, 240]
    assert chat.usage.cost_usd.tolist() == [0, 0]
    await ask_in_cell(chat, "c", "three")
    assert provider.requests[-1].texts == ["one", "first", "two", "", "5", "five", "three"]


@pytest.mark.parametrize(
    ("change", "expected_request_count"),
    [
        pytest.param({}, 0, id="nothing"),
        pytest.param({"x": 2}, 4, id="variable"),
        pytest.param({"tool_result": 2}, 2, id="tool result"),
        pytest.param({"system": "Be brief."}, 5, id="system prompt"),
        pytest.param({"temperature": 1}, 5, id="temperature"),
    ],
)
async def test_change_misses_cache_from_first_affected_request(open_session, provider, change, expected_request_count):
    async def run_notebook(x=1, tool_result=1, system="", **settings):
        chat = open_session(x=x, tool=lambda: tool_result).current_chat
        chat.use(chat.model, **settings)
        chat.system = system
        chat.tools.add("tool")
        for prompt in ("fixed", "{{x}}", "use the tool", "last"):
            await ask_in_cell(chat, prompt, prompt)
        await chat.close()

    provider.default_reply = lambda request: make_tool_call("tool") if request.last_text == "use the tool" else "ok"
    await run_notebook()
    assert len(provider.requests) == 5

    provider.requests.clear()
    await run_notebook(**change)
    assert len(provider.requests) == expected_request_count


async def test_repeated_prompt_in_one_cell_gets_distinct_samples_that_replay(chat):
    for _ in range(2):
        samples = []
        with enter_cell("loop"):
            for _ in range(5):
                samples.append((await chat.ask("Q")).text)
                await chat.undo()
        assert samples == [f"answer {number}" for number in range(1, 6)]


async def test_replay_off_bypasses_cache(chat, monkeypatch):
    await ask_in_cell(chat, "a", "Q")
    monkeypatch.setenv("AGSDK_REPLAY", "off")
    assert (await ask_in_cell(chat, "a", "Q")).text == "answer 2"


async def test_again_replaces_cached_reply(chat):
    texts = [(await ask_in_cell(chat, "a", "Q", again=again)).text for again in (False, False, True, False)]
    assert texts == ["answer 1", "answer 1", "answer 2", "answer 2"]


async def test_failed_again_keeps_cached_reply(chat_with_tool, provider):
    provider.enqueue("old", make_tool_call("pay"), MockReply("part", finish_reason=None))
    await ask_in_cell(chat_with_tool, "a", "Q")
    with pytest.raises(ModelError):
        await ask_in_cell(chat_with_tool, "a", "Q", again=True)
    assert (await ask_in_cell(chat_with_tool, "a", "Q")).text == "old"


async def test_turn_rejected_by_provider_is_not_cached(chat_with_tool, provider):
    provider.enqueue(make_tool_call("pay"), MockError(400))
    with pytest.raises(ModelError):
        await ask_in_cell(chat_with_tool, "a", "Q")
    assert (await ask_in_cell(chat_with_tool, "a", "Q")).recorded_at is None


async def test_rejected_turn_keeps_replies_cached_by_earlier_successful_turn(session, chat_with_tool, provider):
    provider.enqueue(make_tool_call("pay"), "Paid.", MockError(400))
    await ask_in_cell(chat_with_tool, "a", "Pay")
    session.workspace.variables["pay"] = lambda: "something else"
    with pytest.raises(ModelError):
        await ask_in_cell(chat_with_tool, "a", "Pay")

    session.workspace.variables["pay"] = lambda: "paid"
    assert (await ask_in_cell(chat_with_tool, "a", "Pay")).text == "Paid."
    assert len(provider.requests) == 3


async def test_truncated_turn_stays_in_context_and_retry_replays_completed_requests(chat_with_tool, provider):
    provider.enqueue(make_tool_call("pay"), MockReply("It is", finish_reason=None))
    with pytest.raises(ModelError, match="ended before the answer was complete"):
        await ask_in_cell(chat_with_tool, "a", "Pay")

    await ask_in_cell(chat_with_tool, "b", "Did you?")
    assert provider.requests[-1].texts == ["Pay", "", "paid", "It is\n\n(cut short)", "Did you?"]

    await ask_in_cell(chat_with_tool, "a", "Pay")
    assert [request.last_text for request in provider.requests[3:]] == ["paid"]


async def test_turn_that_reaches_model_call_limit_stays_in_context_and_is_not_cached(chat_with_tool, provider):
    provider.enqueue(*[make_tool_call("pay")] * 25)
    with pytest.raises(BudgetError, match="25 model calls"):
        await ask_in_cell(chat_with_tool, "a", "Pay")

    await ask_in_cell(chat_with_tool, "b", "How often?")
    assert provider.requests[-1].tool_results == ["paid"] * 25
    assert (await ask_in_cell(chat_with_tool, "a", "Pay")).recorded_at is None


async def test_reply_that_fails_schema_validation_is_not_cached(chat, provider):
    provider.enqueue(*["not JSON"] * 3, '{"answer": 1}')
    with pytest.raises(ModelError, match="no valid answer"):
        await ask_in_cell(chat, "a", "Count", schema=int)

    turn = await ask_in_cell(chat, "a", "Count", schema=int)
    assert turn.value == 1
    assert turn.recorded_at is None
    assert len(provider.requests[-1].texts) == 1


async def test_cached_reply_rejected_by_new_validator_is_kept(open_session, provider):
    minimum = 0

    class Score(pydantic.BaseModel):
        value: int

        @pydantic.field_validator("value")
        @classmethod
        def check_minimum(cls, value):
            assert value >= minimum
            return value

    provider.enqueue('{"value": 1}', '{"value": 9}')
    values = []
    for minimum in (0, 5, 5, 0):  # noqa: B007
        turn = await ask_in_cell(open_session().current_chat, "a", "Score?", schema=Score)
        values.append(turn.value.value)
    assert values == [1, 9, 9, 1]
