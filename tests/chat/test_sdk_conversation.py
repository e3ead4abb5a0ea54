"""`chat.conversation` and its responses, used through the SDK's `Conversation` interface."""

import asyncio
import threading

import pytest
from google.antigravity import LocalAgentConfig, types
from google.antigravity.conversation.conversation import Conversation
from google.antigravity.triggers.trigger_runner import TriggerRunner

import agsdk_notebook
from agsdk_notebook import BudgetError, InputError, ModelError, StoppedError
from tests.support.cells import ask_in_cell
from tests.support.provider import MockError, MockReply, make_tool_call
from tests.support.waiting import wait_until_async


def get_total_tokens(step):
    usage = dict(step)["usage_metadata"]  # Attribute access emits a warning.
    return usage and usage.total_token_count


async def run_numbered_cells(chat, cell_count):
    for index in range(cell_count):
        await ask_in_cell(chat, str(index), str(index))


@pytest.fixture
async def long_chat(chat):
    """A chat that has run 30 turns and undone the last."""
    await run_numbered_cells(chat, 30)
    await chat.undo()
    return chat


async def test_new_chat_has_an_empty_sdk_conversation(chat):
    assert isinstance(chat.conversation, Conversation)
    assert chat.conversation.history == []
    assert chat.conversation.turn_count == 0
    assert chat.conversation.total_usage.total_token_count == 0


async def test_undone_turn_leaves_history_but_counts_in_total_usage(chat):
    conversation = chat.conversation
    await run_numbered_cells(chat, 30)
    await chat.undo()
    assert conversation.turn_count == 29
    assert conversation.last_response == "re: 28"
    assert conversation.total_usage.total_token_count == chat.usage_frame(total=True).total_tokens[0] == 3600


async def test_resumed_conversation_has_the_same_history_and_usage(long_chat, open_session):
    conversation = (await open_session().resume()).conversation
    assert conversation.turn_count == 29
    assert [step.content for step in conversation.history] == long_chat.history.content.tolist()
    assert conversation.total_usage == long_chat.conversation.total_usage


async def test_replayed_conversation_has_the_same_history_and_zero_usage(long_chat, open_session):
    replayed_chat = open_session().current_chat
    await run_numbered_cells(replayed_chat, 29)
    conversation = replayed_chat.conversation
    assert conversation.turn_count == 29
    assert [step.content for step in conversation.history] == long_chat.history.content.tolist()
    assert conversation.total_usage.total_token_count == 0


async def test_each_model_call_has_one_step_with_its_usage(open_session, provider):
    chat = open_session(noop=lambda: None).current_chat
    chat.tools.add("noop")
    provider.enqueue(
        MockReply(tool_calls=[("noop", {})], usage=(1, 1)),
        MockReply("Again.", tool_calls=[("noop", {})], usage=(2, 2)),
        "Done.",
    )
    await chat.conversation.send("Go")
    received_steps = {step.id: step async for step in chat.conversation.receive_steps()}
    resumed_chat = await open_session().resume()
    for steps in (received_steps.values(), chat.conversation.history, resumed_chat.conversation.history):
        assert [(step.type.name, get_total_tokens(step)) for step in steps] == [
            ("TEXT_RESPONSE", None),
            ("TOOL_CALL", 2),
            ("TEXT_RESPONSE", 4),
            ("TOOL_CALL", None),
            ("TEXT_RESPONSE", 120),
        ]
        assert [step.content for step in steps if step.is_complete_response] == ["Again.", "Done."]


async def test_responses_stream_and_share_the_turn_queue_with_the_chat(chat, provider):
    resume_stream = threading.Event()
    provider.enqueue(MockReply(["It is", resume_stream, " so."], thoughts="Hmm."), MockReply("Second.", usage=(7, 1)))
    first_response = await chat.conversation.chat("{{typed}}")
    second_response = await chat.conversation.chat("two")
    third_run = chat.start("three")
    assert not chat.conversation.is_idle
    tokens = []
    async for token in first_response:
        tokens.append(token)
        resume_stream.set()
    assert tokens == ["It is", " so."]
    assert [thought async for thought in first_response.thoughts] == ["Hmm."]
    await third_run
    assert await second_response.text() == "Second."
    assert second_response.usage_metadata.total_token_count == 8
    assert provider.requests[-1].texts == ["{{typed}}", "It is so.", "two", "Second.", "three"]
    assert chat.conversation.is_idle


async def test_prompt_with_image_and_schema_yields_tool_calls_and_structured_output(session, chat, provider):
    session.workspace.variables["noop"] = lambda: None
    chat.tools.add("noop")
    provider.enqueue(make_tool_call("noop"), '{"answer": 3}')
    response = await chat.conversation.chat(["Count", types.Image(data=b"\x89PNG", mime_type="image/png")], schema=int)
    assert [call.name async for call in response.tool_calls] == ["noop"]
    assert await response.structured_output() == 3
    assert "image_url" in str(provider.requests[0].body)


async def test_structured_output_is_none_for_a_later_turn_without_schema(chat, provider):
    provider.enqueue('{"answer": 3}', "plain")
    await (await chat.conversation.chat("Count", schema=int)).text()
    response = await chat.conversation.chat("More")
    assert await response.structured_output() is None


async def test_none_prompt_raises_input_error(chat):
    with pytest.raises(InputError, match="prompt must be text, images"):
        await chat.conversation.chat(None)


async def test_failure_and_cancellation_end_only_their_own_response(chat, provider):
    provider.enqueue(MockError(400, "bad"), MockReply(["part", threading.Event()]))
    failing_response = await chat.conversation.chat("a")
    stalled_response = await chat.conversation.chat("b")
    last_response = await chat.conversation.chat("c")
    with pytest.raises(ModelError, match="bad"):
        await failing_response.text()
    assert await anext(aiter(stalled_response)) == "part"
    await stalled_response.cancel()
    with pytest.raises(StoppedError):
        await stalled_response.text()
    assert await last_response.text() == "re: c"


async def test_receive_steps_yields_earlier_deltas_of_a_running_turn(chat, provider):
    resume_stream = threading.Event()
    provider.enqueue(MockReply(["early", resume_stream, " late"]))
    active_run = chat.start("Hi")
    await wait_until_async(lambda: active_run.turn.text)
    deltas = []
    async for step in chat.conversation.receive_steps():
        deltas.append(step.content_delta)
        resume_stream.set()
    assert deltas == ["Hi", "early", " late", ""]


async def test_show_prints_a_response_and_returns_its_turn(chat, capsys):
    response = await chat.conversation.chat("Hi")
    turn = await agsdk_notebook.show(response)
    assert turn.number == 1
    assert await response.text() == "re: Hi"
    assert capsys.readouterr().out == "re: Hi\n"


async def test_sdk_trigger_runner_sends_prompts_through_the_connection(chat):
    async def send_greeting(context):
        await context.send("From a trigger")
        await asyncio.Future()

    async with TriggerRunner([send_greeting], chat.conversation.connection):
        await wait_until_async(lambda: chat.conversation.last_response == "re: From a trigger")


@pytest.mark.parametrize(
    ("sdk_class", "expected_names"),
    [
        (
            Conversation,
            """cancel chat clear_history compaction_indices connection conversation_id create disconnect
            get_last_structured_output history is_idle last_response last_turn_usage receive_chunks receive_steps
            sandbox_status send total_usage trajectory_usages turn_count wait_for_idle wait_for_wakeup""",
        ),
        (
            types.ChatResponse,
            "cancel chunks resolve stop_reason structured_output text thoughts tool_calls usage_metadata",
        ),
    ],
    ids=["Conversation", "ChatResponse"],
)
def test_sdk_class_has_no_public_member_that_the_adapter_does_not_know(sdk_class, expected_names):
    assert [name for name in dir(sdk_class) if not name.startswith("_")] == expected_names.split()


@pytest.mark.parametrize(
    "limit_name", ["max_model_calls", "max_tool_calls", "max_input_tokens", "max_output_tokens", "max_total_tokens"]
)
async def test_stop_reason_names_the_config_limit_that_ended_the_turn(chat, provider, limit_name):
    def poll():
        pass

    chat.configure(LocalAgentConfig(tools=[poll], budget_config=types.BudgetConfig(**{limit_name: 1})))
    provider.default_reply = make_tool_call("poll")
    response = await chat.conversation.chat("Loop")
    with pytest.raises(BudgetError):
        await response.text()
    assert response.stop_reason == f"{limit_name.upper()}_EXCEEDED"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [("Hi", "UNSPECIFIED"), (MockError(400), "UNSPECIFIED"), (MockError(402), "QUOTA_EXHAUSTED")],
)
async def test_stop_reason_reports_only_quota_errors_of_the_provider(chat, provider, reply, expected):
    provider.default_reply = reply
    response = await chat.conversation.chat("Hi")
    await asyncio.gather(response.text(), return_exceptions=True)
    assert response.stop_reason == expected


async def test_wait_for_wakeup_returns_false_if_no_turn_starts(chat):
    assert not await chat.conversation.wait_for_wakeup(0)


async def test_wait_for_wakeup_returns_true_when_a_turn_starts(chat):
    wakeup_task = asyncio.create_task(chat.conversation.wait_for_wakeup(30))
    await asyncio.sleep(0)
    await chat.ask("Hi")
    assert await wakeup_task


async def test_disconnect_stops_the_running_turn(chat, provider):
    provider.enqueue(MockReply(["a", threading.Event()]))
    run = chat.start("Hi")
    await chat.conversation.disconnect()
    assert run.turn.status == "stopped"
