"""`--tool`: rows that call the user's functions."""

import asyncio
import contextlib
import json
import threading

import pydantic
import pytest
from google.antigravity import LocalAgentConfig, types
from google.antigravity.hooks import hooks, policy

from agsdk_notebook import Quote
from agsdk_notebook.errors import BudgetError, InputError, NotRecordedError, StoppedError
from agsdk_notebook.values.omissions import OmissionWarning
from tests.support.provider import make_tool_call
from tests.support.record_files import RecordingProject
from tests.support.waiting import wait_until_async

TIMEOUT_SECONDS = 30


def get_stock(product: str) -> int:
    """Return the number of units in stock."""
    return {"lamp": 12, "desk": 3}[product]


def make_lookup_reply(request):
    """Call the first tool with the row's text, and then answer with the tool's result."""
    if request.tool_results:
        return request.tool_results[-1]
    return make_tool_call(request.tool_names[0], product=request.texts[0])


@pytest.fixture(autouse=True)
def script_provider(provider):
    provider.default_reply = make_lookup_reply


async def test_each_row_gets_its_own_tool_result_and_call_count(chat, protocol):
    result = await chat.each(["lamp", "desk", "lamp", "sofa"], "{{row}}", tools=[get_stock], limit=3)

    assert list(result) == ["answer", "tool_calls", "error"]
    assert result.answer[:3].tolist() == ["12", "3", "12"]
    assert result.tool_calls.tolist() == [1, 1, 1, 0]
    assert result.attrs["total_tokens"] == 4 * 120
    assert chat.history.empty


async def test_preview_has_tools_instructions_and_two_requests_per_row(chat):
    preview = await chat.create_table_job("each", [["lamp", "desk"]], "{{row}}", tools=[get_stock]).build_preview()

    assert "4 new requests" in preview
    assert "at most 10 replies" in preview
    assert "get_stock: Return the number of units in stock." in preview


async def test_answer_after_tool_call_is_validated_against_its_row(chat, provider, protocol):
    class Stock(pydantic.BaseModel):
        product: Quote

    provider.enqueue(make_lookup_reply, json.dumps({"product": "sofa"}), json.dumps({"product": "lamp"}))

    result = await chat.each(["lamp"], "{{row}}", tools=[get_stock], schema=Stock)

    assert result["product"].tolist() == ["lamp"]


async def test_exception_goes_to_model_as_in_turn_and_is_reported(chat):
    chat.tools.add(get_stock)
    turn = await chat.ask("sofa")

    job_turn = await chat.create_table_job("each", [["sofa", "lamp"]], "{{row}}", tools=["get_stock"]).start(chat)

    assert job_turn.value.answer[0] == turn.text.strip()
    assert job_turn.notes == [
        "1 of 2 tool calls failed or were denied, and the model got the error. The first: get_stock: KeyError: 'sofa'"
    ]


async def test_stop_iteration_in_function_goes_to_model(chat):
    def find_product(product):
        return next(iter(()))

    result = await chat.each(["lamp"], "{{row}}", tools=[find_product])

    assert "StopIteration" in result.answer[0]


async def test_row_fails_after_ten_model_calls_and_others_continue(chat, provider):
    provider.default_reply = lambda request: (
        make_tool_call("get_stock", product="lamp") if request.texts[0] == "endless" else "none"
    )

    result = await chat.each(["endless", "desk"], "{{row}}", tools=[get_stock])

    assert "limit of 10 model calls" in result.error[0]
    assert result.answer[1] == "none"
    assert result.tool_calls.tolist() == [9, 0]
    assert len(provider.requests) == 11


async def test_blocked_calls_do_not_stall_other_rows(chat, provider):
    row_count = 40  # More than the threads of asyncio's default executor.
    barrier = threading.Barrier(row_count, timeout=TIMEOUT_SECONDS)

    def wait_for_all_rows(product):
        barrier.wait()
        return product

    rows = [f"product {index}" for index in range(row_count)]
    result = await chat.each(rows, "{{row}}", tools=[wait_for_all_rows])

    assert result.answer.tolist() == rows


async def test_concurrency_of_one_runs_one_row_at_a_time(chat, provider):
    await chat.each(["lamp", "desk"], "{{row}}", tools=[get_stock], concurrency=1)

    assert [request.texts[0] for request in provider.requests] == ["lamp", "lamp", "desk", "desk"]


async def test_second_stop_ends_job_while_function_is_blocked(chat):
    started_event = threading.Event()
    release_event = threading.Event()

    def block(product):
        started_event.set()
        release_event.wait(TIMEOUT_SECONDS)

    run = chat.create_table_job("each", [["lamp"]], "{{row}}", tools=[block]).start(chat)
    await wait_until_async(started_event.is_set)
    run.stop()
    await wait_until_async(lambda: "Waiting for 1 tool call" in run.turn.wait_status)
    run.stop()

    with pytest.raises(StoppedError):
        await run
    release_event.set()


async def test_rerun_sends_only_requests_whose_tool_result_changed(chat, provider):
    stock = {"lamp": 12, "desk": 3}

    async def read_stock(product):
        return stock[product]

    await chat.each(list(stock), "{{row}}", tools=[read_stock])
    stock["desk"] = 4
    result = await chat.each(list(stock), "{{row}}", tools=[read_stock])

    assert result.answer.tolist() == ["12", "4"]
    assert [request.tool_results for request in provider.requests[4:]] == [["4"]]


async def test_changed_tool_result_in_replay_only_mode_raises(chat, monkeypatch):
    stock = [12]

    def read_stock(product):
        return stock[0]

    await chat.each(["lamp"], "{{row}}", tools=[read_stock])
    stock[0] = 11
    monkeypatch.setenv("AGSDK_REPLAY", "only")

    with pytest.raises(NotRecordedError):
        await chat.each(["lamp"], "{{row}}", tools=[read_stock])


async def test_record_file_replays_answers_and_failures_without_provider(provider, monkeypatch):
    async with contextlib.aclosing(RecordingProject(provider, monkeypatch)) as project:
        provider.default_reply = make_lookup_reply
        arguments = (["lamp", "sofa"], "{{row}}")
        options = {"tools": [get_stock], "schema": int}
        provider.enqueue(make_lookup_reply, json.dumps({"answer": 12}))
        original = await project.open_session().current_chat.each(*arguments, **options, concurrency=1)
        replayed = await project.open_clone().current_chat.each(*arguments, **options)

    assert original.error.notna().tolist() == [False, True]
    assert replayed.answer[0] == 12
    assert replayed.error[1] == "This row failed when it was recorded."


async def test_policy_denies_call_before_it_runs(chat):
    deny_desk = policy.deny("get_stock", when=lambda arguments: arguments["product"] == "desk")
    chat.configure(LocalAgentConfig(policies=[deny_desk, policy.allow("*")]))

    result = await chat.each(["lamp", "desk"], "{{row}}", tools=[get_stock])

    assert result.answer[0] == "12"
    assert "Denied by policy" in result.answer[1]


async def test_hooks_of_concurrent_rows_have_separate_turn_contexts(chat):
    barrier = asyncio.Barrier(2)
    answers_by_prompt = {}

    async def wait_for_both_rows(product):
        await barrier.wait()
        return get_stock(product)

    class SavePrompt(hooks.PreTurnHook):
        async def run(self, context, data):
            context.set_state("prompt", data)
            return types.HookResult(allow=True)

    class SaveAnswer(hooks.PostTurnHook):
        async def run(self, context, data):
            answers_by_prompt[context.get_state("prompt")] = data

    chat.configure(LocalAgentConfig(hooks=[SavePrompt(), SaveAnswer()]))
    await chat.each(["lamp", "desk"], "{{row}}", tools=[wait_for_both_rows])

    assert answers_by_prompt == {"lamp": "12", "desk": "3"}


async def test_step_hook_gets_steps_of_row(chat):
    step_types = []
    chat.configure(LocalAgentConfig(hooks=[hooks._post_step(lambda step: step_types.append(step.type.name))]))

    await chat.each(["lamp"], "{{row}}", tools=[get_stock])

    assert step_types == ["TOOL_CALL", "TEXT_RESPONSE"]


@pytest.mark.parametrize("limit", [{"max_tool_calls": 1}, {"max_model_calls": 3}])
async def test_config_budget_counts_calls_of_all_rows(chat, provider, limit):
    chat.configure(LocalAgentConfig(budget_config=types.BudgetConfig(**limit)))

    with pytest.raises(BudgetError, match=next(iter(limit))):
        await chat.each(["lamp", "desk"], "{{row}}", tools=[get_stock], concurrency=1)

    assert len(provider.requests) == 3


async def test_max_cost_ends_job_between_calls_of_one_row(chat, provider):
    with pytest.raises(BudgetError, match="--max-cost"):
        await chat.each(["lamp"], "{{row}}", tools=[get_stock], max_cost=110)

    assert len(provider.requests) == 1


async def test_truncated_results_are_reported_as_one_omission(chat, provider):
    def read_manual(product):
        return f"{product} manual\n" * 20_000

    with pytest.warns(OmissionWarning):
        result = await chat.each(["lamp", "armchair"], "{{row}}", tools=[read_manual])

    kinds = [(omission["source"], omission["unit"], omission["reason"]) for omission in result.attrs["omissions"]]
    assert kinds
    assert len(set(kinds)) == len(kinds)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": ["run_python"]}, "only your own functions"),
        ({"tools": ["run_command"]}, "only your own functions"),
        ({"tools": ["missing"]}, "not a function"),
        ({"tools": [get_stock], "batch": True}, "combined with --batch"),
        ({"tools": [get_stock], "pack": 5}, "combined with --pack"),
        ({"tools": [get_stock], "schema": pydantic.create_model("Answer", tool_calls=int)}, "--tool reserves"),
    ],
)
async def test_invalid_tool_option_is_refused(chat, options, message):
    with pytest.raises(InputError, match=message):
        await chat.each(["lamp"], "{{row}}", **options)


@pytest.mark.parametrize("operator", ["each", "rank"])
async def test_job_names_functions_that_it_does_not_offer_before_it_starts(chat, operator):
    chat.tools.add(get_stock)
    prompt = "{{row}}" if operator == "each" else "The largest."

    job = chat.create_table_job(operator, [["lamp", "desk"]], prompt)

    assert any("--tool get_stock" in note for note in job.notes)


async def test_job_that_is_not_displayed_prints_functions_that_it_does_not_offer(chat, provider, capsys):
    provider.default_reply = "ok"
    chat.tools.add(get_stock)
    await chat.each(["lamp"], "{{row}}")
    assert "--tool get_stock" in capsys.readouterr().err


async def test_empty_variables_hide_chat_variables_from_job(chat):
    chat.variables = {"secret_plan": "x"}
    with pytest.raises(InputError, match="no variable"):
        await chat.each(["lamp"], "{{row}} {{secret_plan}}", variables={})


@pytest.mark.slow
def test_magic_offers_each_named_function(kernel, provider):
    kernel.run("rows = ['lamp']\ndef get_price(product): return 5\ndef get_stock(product): return 12")

    kernel.run("%%agent --each rows --tool get_price --tool get_stock -o result\n{{row}}")

    assert provider.requests[-1].tool_names == ["get_price", "get_stock"]
    assert provider.requests[-1].tool_results == ["5"]
