"""Behaviour that every backend must have: the four built-in protocols, and three through the pydantic-ai adapter."""

import itertools
import json
import re
import threading

import pytest

from agsdk_notebook import BudgetError, ModelError, StoppedError
from agsdk_notebook.messages import Media
from tests.support.protocols import SIGNATURE_PREFIXES
from tests.support.provider import MODELS_BY_PROTOCOL, MockError, MockReply, make_tool_call
from tests.support.tools import THINK_AND_ADD, Sum, add, plot
from tests.support.waiting import wait_until_async

MODELS_BY_BACKEND = MODELS_BY_PROTOCOL | {
    "pydantic-ai chat": "pydantic-ai/openai-chat:gpt-4o",
    "pydantic-ai responses": "pydantic-ai/openai:gpt-6-luna",
    "pydantic-ai messages": "pydantic-ai/anthropic:claude-sonnet-5",
}


@pytest.fixture(autouse=True)
def placeholder_api_keys(isolated_environment, monkeypatch):
    """Set the API keys that the official clients require even for a loopback server."""
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "not-needed")


@pytest.fixture(params=MODELS_BY_BACKEND)
def backend(request, provider, monkeypatch):
    monkeypatch.setenv("AGSDK_MODEL", MODELS_BY_BACKEND[request.param])
    return request.param


def find_signature_protocols(request):
    """Return the names of the protocols whose reasoning signatures occur in `request`."""
    body = json.dumps(request.body)
    return {name for name, prefix in SIGNATURE_PREFIXES.items() if f'"{prefix}' in body}


def make_tool_loop_reply(request):
    """Return two calls of `add` for a prompt, and a final answer for their results. Both have reasoning."""
    last_role, _ = request.messages[-1]
    return MockReply("Done.", "So.") if last_role == "tool" else THINK_AND_ADD


async def test_turn_has_streamed_text_thoughts_and_usage(backend, chat, provider):
    # On Responses, pydantic-ai does not request reasoning summaries by default.
    thoughts = "" if backend == "pydantic-ai responses" else "Hmm."
    provider.enqueue(MockReply(["Hel", "lo"], thoughts=thoughts))
    if backend == "pydantic-ai messages":
        chat.use(chat.model, thinking="low")

    turn = await chat.ask("Hi")

    assert turn.text == "Hello"
    assert turn.thoughts == thoughts
    assert turn.usage.prompt_tokens == 100
    assert turn.usage.output_tokens + (turn.usage.thought_tokens or 0) + 100 == turn.usage.total_tokens
    assert turn.usage.cost_usd > 0


async def test_second_request_has_system_prompt_and_previous_turn(backend, chat, provider):
    provider.enqueue(MockReply(["Hel", "lo"], thoughts="Hmm."))
    if backend == "pydantic-ai messages":
        chat.use(chat.model, thinking="low")
    chat.system = "Be brief."

    await chat.ask("Hi")
    await chat.ask("More")

    assert provider.requests[1].texts == ["Hi", "Hello", "More"]
    assert provider.requests[1].system_prompt.endswith("Be brief.")


async def test_tool_loop_sends_back_parallel_results_and_signed_reasoning(backend, chat, provider):
    chat.tools.add(add)
    provider.enqueue(
        THINK_AND_ADD, MockReply(thoughts="Again.", tool_calls=[("add", {"a": 3, "b": 4})]), MockReply("7", "Done.")
    )

    turn = await chat.ask("Add")
    await chat.ask("Thanks")

    assert [step.result for step in turn.tool_calls] == ["3", None, "7"]
    request = provider.requests[-1]
    first_result, validation_error, last_result = request.tool_results
    assert first_result == "3"
    assert "integer" in validation_error
    assert last_result == "7"
    signature_prefix = SIGNATURE_PREFIXES.get(request.codec.name)
    expected_signature_count = 3 if signature_prefix else 0
    assert json.dumps(request.body).count(f'"{signature_prefix}') == expected_signature_count


async def test_image_in_tool_result_and_attached_pdf_are_each_sent_once(backend, chat, provider):
    chat.tools.add(plot, add)
    provider.enqueue(MockReply(tool_calls=[("plot", {}), ("add", {"a": 1})]), "Red.")
    pdf = Media("paper.pdf", "application/pdf", b"%PDF-1.4 one page")

    turn = await chat.ask("Plot", attach=pdf)

    body = json.dumps(provider.requests[-1].body)
    image_base64 = turn.tool_calls[0].output.outputs[0]["data"]["image/png"]
    assert turn.text == "Red."
    assert body.count(image_base64) == 1
    assert body.count(pdf.base64_data) == 1


async def test_schema_is_sent_natively_and_invalid_answer_is_retried(backend, chat, provider):
    provider.enqueue('{"total": 12}', '{"total": 2}')
    turn = await chat.ask("Guess", schema=Sum)
    assert turn.value == Sum(total=2)
    assert re.search('"json_schema"|responseJsonSchema', json.dumps(provider.requests[0].body))


async def test_schema_turn_can_call_tool_added_after_earlier_schema_turn(backend, chat, provider):
    provider.enqueue('{"total": 2}', make_tool_call("add", a=1, b=2), '{"total": 3}')
    await chat.ask("Guess", schema=Sum)
    chat.tools.add(add)
    turn = await chat.ask("Add", schema=Sum)
    assert turn.value == Sum(total=3)
    assert provider.requests[-1].tool_results == ["3"]


@pytest.mark.parametrize(
    ("reply", "error_pattern", "expected_request_count"),
    [
        pytest.param(MockError(401, "Who are you"), "Who are you.*API key was rejected", 1, id="401"),
        pytest.param(MockError(429, "Slow down"), "Slow down", 4, id="429"),
        pytest.param(MockError(400, "Something odd"), "Something odd", 1, id="400"),
        pytest.param(MockReply("part", finish_reason="drop"), "ended before the answer", 1, id="disconnect"),
        pytest.param(MockReply("part", finish_reason=None), "ended before the answer", 1, id="no finish reason"),
        pytest.param(MockReply("part", finish_reason="error"), "overloaded", 1, id="error event"),
        pytest.param(MockReply("part", finish_reason="length"), "length limit", 1, id="length limit"),
        pytest.param(MockReply("part", finish_reason="safety"), "safety filter", 1, id="safety filter"),
    ],
)
async def test_provider_error_reports_cause_and_next_turn_succeeds(
    backend, chat, provider, reply, error_pattern, expected_request_count
):
    provider.default_reply = reply
    with pytest.raises(ModelError, match=error_pattern):
        await chat.ask("Fail")
    assert len(provider.requests) == expected_request_count

    provider.enqueue("Fine.")
    turn = await chat.ask("Next")
    assert turn.text == "Fine."


async def test_turns_stopped_during_text_and_during_tool_call_remain_in_context(backend, chat, provider):
    async def stop():
        run.stop()
        await wait_until_async(lambda: False)

    chat.tools.add(stop)

    # Stop while text is streaming, which closes the connection.
    provider.enqueue(MockReply(["Once", threading.Event()], "Hmm."))
    run = chat.start("Story")
    await wait_until_async(lambda: run.turn.text)
    await chat.stop()
    await wait_until_async(lambda: provider.requests[0].is_disconnected)

    # Stop during the first of two tool calls.
    provider.enqueue(MockReply("", "Hmm.", [("stop", {}), ("stop", {})]))
    run = chat.start("Call")
    with pytest.raises(StoppedError):
        await run

    await chat.ask("Go on")
    assert provider.requests[-1].texts[:3] == ["Story", "Once", "Call"]
    assert len(provider.requests[-1].tool_results) == 2


@pytest.mark.slow
async def test_chat_that_switches_between_any_two_backends_can_be_replayed_and_resumed(open_session, provider):
    model_pairs = list(itertools.permutations(MODELS_BY_BACKEND.values(), 2))

    async def run_all_model_pairs():
        """Run one chat for each pair in a new session, and return the name of the last chat."""
        session = open_session()
        for model_pair in model_pairs:
            chat = session.get_chat(f"c{len(session.chats)}")
            chat.tools.add(add)
            for model in model_pair:
                await chat.ask(f"Add for {chat.name}", model=model)
        await session.close()
        return chat.name

    # The second backend receives the tool results of the first, but no signature of another protocol.
    provider.default_reply = make_tool_loop_reply
    last_chat_name = await run_all_model_pairs()
    request_count = len(provider.requests)
    assert all(find_signature_protocols(request) <= {request.codec.name} for request in provider.requests)
    assert [len(request.tool_results) for request in provider.requests] == [0, 2, 2, 4] * len(model_pairs)

    # A second session replays every turn.
    await run_all_model_pairs()
    assert len(provider.requests) == request_count

    # A resumed chat sends its stored tool results and signatures.
    _, last_model = model_pairs[-1]
    resumed_chat = await open_session().resume(last_chat_name)
    resumed_chat.tools.add(add)
    await resumed_chat.ask("Add", model=last_model)
    assert len(provider.requests[-1].tool_results) == 6
    assert find_signature_protocols(provider.requests[request_count]) == {"responses"}


async def test_signed_reasoning_stays_valid_after_compaction_and_tool_changes(backend, chat, provider):
    def make_reply(request):
        return "THE SUMMARY" if "Summarise" in request.system_prompt else make_tool_loop_reply(request)

    chat.use(chat.model, context_window=3000)
    chat.tools.add(add)
    provider.default_reply = make_reply

    # Exceed the context window, so that earlier turns are summarised.
    for index in range(8):
        await chat.ask(f"fact {index} " + "lorem ipsum " * 120)
    assert "THE SUMMARY" in provider.requests[-1].texts[0]

    # Add a tool.
    chat.tools.add(plot)
    await chat.ask("With another tool")
    request = provider.requests[-1]
    assert find_signature_protocols(request) == {request.codec.name} & SIGNATURE_PREFIXES.keys()

    # Remove all tools.
    chat.tools.remove("add", "plot")
    provider.enqueue("Without.")
    turn = await chat.ask("With none")
    assert turn.text == "Without."


async def test_table_job_answers_each_row_and_counts_against_budget(backend, chat, provider):
    results = await chat.each([1, 2], "Row {{row}}")
    assert results.answer.tolist() == ["re: Row 1", "re: Row 2"]

    chat.budget = "$0.00001"
    with pytest.raises(BudgetError, match="budget of"):
        await chat.ask("More")
    assert len(provider.requests) == 2
