"""`run_sync`: the async API from a script, a thread, a running event loop and a cell."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agsdk_notebook import Chat, InputError, ModelError, OmissionWarning, StoppedError, run_sync, show
from tests.support.provider import MockError, MockReply, make_tool_call
from tests.support.waiting import wait_until


def test_chat_keeps_its_context_between_calls(provider):
    chat = Chat()
    run_sync(chat.ask("First"))
    assert run_sync(chat.ask("Second")).text == "re: Second"
    assert provider.requests[1].texts == ["First", "re: First", "Second"]


def test_error_is_raised_and_chat_stays_usable(provider):
    chat = Chat()
    provider.enqueue(MockError(400))
    with pytest.raises(ModelError):
        run_sync(chat.ask("First"))
    assert run_sync(chat.ask("Second")).text == "re: Second"


def test_argument_that_is_not_awaitable_raises_input_error(provider):
    with pytest.raises(InputError, match="got method"):
        run_sync(Chat().ask)


def test_question_prints_nothing(provider, capsys):
    run_sync(Chat().ask("Hi"))
    assert capsys.readouterr() == ("", "")


def test_question_about_a_truncated_value_warns(provider):
    with pytest.warns(OmissionWarning, match="log"):
        run_sync(Chat().ask("{{log}}", variables={"log": "x" * 210_000}))


def test_table_job_reports_progress_on_stderr(provider, capsys):
    frame = run_sync(Chat().each(["lamp", "desk"], "{{row}}"))
    stdout, stderr = capsys.readouterr()
    assert (len(frame), stdout) == (2, "")
    assert "100% of the rows" in stderr


def test_answer_over_a_table_is_not_printed(provider, capsys):
    run_sync(Chat().ask("Summarise", over=["lamp", "desk"]))
    assert capsys.readouterr().out == ""


def test_job_that_the_caller_shows_is_reported_once(provider, capsys):
    async def show_job():
        chat = Chat()
        await show(chat.create_table_job("each", [["lamp"]], "{{row}}").start(chat))

    run_sync(show_job())
    assert capsys.readouterr().err.count("100% of the rows") == 1


def test_tool_runs_on_the_calling_thread_and_can_call_run_sync(provider):
    def translate():
        assert threading.current_thread() is threading.main_thread()
        return run_sync(Chat().ask("Inner")).text

    provider.enqueue(make_tool_call("translate"))
    run_sync(Chat(tools=[translate]).ask("Outer"))
    assert provider.requests[-1].tool_results == ["re: Inner"]


def test_threads_can_share_a_chat(provider):
    chat = Chat()
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda prompt: run_sync(chat.ask(prompt)).text, "abcdefgh"))
    assert texts == [f"re: {prompt}" for prompt in "abcdefgh"]


async def test_call_inside_a_running_loop_returns_its_result(chat):
    assert run_sync(chat.ask("Hi")).text == "re: Hi"


def test_interrupt_stops_the_turn_and_chat_stays_usable(provider):
    chat = Chat()
    provider.enqueue(MockReply(["Once", threading.Event()]))
    interrupt_handler = signal.getsignal(signal.SIGINT)

    async def ask_and_interrupt():
        run = chat.start("First")
        run.turn.callbacks.append(lambda: run.turn.text and signal.raise_signal(signal.SIGINT))
        await run

    with pytest.raises(StoppedError) as raised:
        run_sync(ask_and_interrupt())
    signal.signal(signal.SIGINT, interrupt_handler)

    assert (raised.value.turn.status, raised.value.turn.text) == ("stopped", "Once")
    assert run_sync(chat.ask("Second")).text == "re: Second"


@pytest.mark.slow
def test_ctrl_c_in_script_keeps_the_answered_rows_and_exits_cleanly(provider):
    provider.default_reply = lambda _: MockReply("ok", delay_seconds=0.05)
    code = """
from agsdk_notebook import Chat, StoppedError, run_sync
try:
    run_sync(Chat().each(list(range(900)), "{{row}}", concurrency=1))
except StoppedError as error:
    print(error.turn.value.answer.count())
"""
    command = [sys.executable, "-W", "default::ResourceWarning", "-c", code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: len(provider.requests) >= 2)
        process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate()

    assert stdout == f"{len(provider.requests)}\n", stderr
    assert "Unclosed" not in stderr


def test_function_that_a_cell_calls_shows_the_job_and_returns_its_frame(kernel):
    execution = kernel.run(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "from agsdk_notebook import current, run_sync\n"
        "def label(rows): return run_sync(current().each(rows, '{{row}}')).answer.tolist()\n"
        "with ThreadPoolExecutor() as pool: print(label(['a', 'b']), pool.submit(label, ['c']).result())"
    )
    assert "['re: a', 're: b'] ['re: c']" in execution.stream_text
    assert "2 of 2 rows" in execution.markdown
