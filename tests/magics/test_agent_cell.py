"""The `%%agent` cell magic in a real kernel: output, prompts, usage errors, stopping and replay."""

import contextlib
import subprocess
import sys
import threading

import pytest

from tests.support.kernels import WIDGET_MIME_TYPE, KernelDriver, is_alive
from tests.support.provider import MockError, MockReply
from tests.support.waiting import wait_until

ERROR_MESSAGES_BY_SOURCE = {
    "%%agent": "prompt is empty",
    "%%agent What is this?\n": "Put the prompt on the lines below",
    "%%agent --modle x\nHi": "Did you mean '--model'",
    "%%agent -m nonsense\nHi": "Unknown model",
    "%%agent -o 1st\nHi": "-o must be a Python variable name, got '1st'",
    "%%agent -o sales\n{{slaes}}": "Did you mean 'sales'",
    "%%agent --schema Nothing\nHi": "--schema Nothing: there is no variable",
    "%%agent --limit 3\nHi": "--limit (limit=) requires --each",
    "%agent histroy": "Did you mean 'history'",
    "%agent history -c mian": "Did you mean 'main'",
    "%agent budget lots": "must be a token count",
    "%agent system Use bash -c cmd": "`-c cmd` after unquoted instructions is ambiguous",
    "%agent use 'open": "quote",
    "%agent key gemini AIza-secret": "do not type the key",
    "%trigger every t 5m": "prompt is empty",
    "%trigger cron t 0 9 * * * Hi": "in quotes",
    "%trigger test t": "no trigger 't'",
}


def test_reply_streams_in_widget_and_ends_as_static_output(provider, protocol, start_kernel):
    kernel = start_kernel()
    start_text = threading.Event()
    finish_text = threading.Event()
    provider.enqueue(MockReply([start_text, "**Bold** start", finish_text, " and end."], thoughts="Let me see."))

    # While the reply streams, a widget shows the thoughts and the partial text.
    execution = kernel.submit("%%agent -o answer\nHello")
    kernel.wait_for_text("Let me see.")
    start_text.set()
    kernel.wait_for_text("<strong>Bold</strong> start")
    assert WIDGET_MIME_TYPE in execution.displays[0]

    # On completion, static Markdown replaces the widget.
    finish_text.set()
    kernel.wait_for_completion(execution)
    assert set(execution.displays[0]) == {"text/markdown", "text/plain"}
    assert "Thoughts</summary>\n\nLet me see.\n\n</details>\n\n**Bold** start and end." in execution.markdown
    assert "125 tokens · " in execution.text
    assert kernel.widget_html == ""
    assert execution.stream_text == ""
    assert provider.requests[0].tool_names == ["edit_cell", "inspect", "read_notebook", "run_python"]

    # The output variable holds the turn.
    assert kernel.evaluate("str(answer)") == "**Bold** start and end."
    assert kernel.evaluate("answer.thoughts") == "Let me see."
    assert "**Bold**" in kernel.run("answer").markdown

    # The turn added no log handler, and the lazily imported modules load on first use.
    assert kernel.evaluate("__import__('logging').root.handlers") == []
    assert kernel.evaluate("{'google.genai', 'httpx2'} & set(__import__('sys').modules) == set()")
    assert kernel.evaluate("__import__('genai_prices').UpdatePrices().request_timeout.connect") > 0
    kernel.run("from google.antigravity.tools import schema_utils\nfrom google import genai")
    assert kernel.evaluate("schema_utils.normalize_schema(genai.types.Type.STRING)") == "string"


def test_prompts_are_sent_verbatim_and_usage_errors_are_one_line(kernel, provider):
    # IPython neither transforms nor expands a prompt.
    for prompt in ('>>> d = {"a": {"b": 1}}\n... $d {d}', "  indented?\n!ls\n%time x?\n\\n \\", "In [1]: x"):
        kernel.run(f"%%agent\n{prompt}")
        assert provider.requests[-1].last_text == prompt
    kernel.run("%agent system Don't use {braces} or $HOME, will you?")
    kernel.run("%%agent --raw\n{{typed}}")
    assert provider.requests[-1].system_prompt.endswith("Don't use {braces} or $HOME, will you?")
    assert provider.requests[-1].last_text == "{{typed}}"

    # A usage error is one line, sends no request and changes no variable.
    kernel.run("sales = 1")
    request_count = len(provider.requests)
    for source, expected_message in ERROR_MESSAGES_BY_SOURCE.items():
        execution = kernel.try_run(source)
        assert expected_message in execution.error
        assert [len(traceback) for traceback in execution.tracebacks] == [1]
        assert "\n" not in execution.error
        assert "AIza" not in execution.error
    assert len(provider.requests) == request_count
    assert kernel.evaluate("sales") == 1

    # --help is not an error.
    for source in ("%%agent --help", "%agent --help", "%agent system -h", "%trigger cron --help"):
        assert "usage:" in kernel.run(source).stream_text


def test_interrupt_or_stop_button_keeps_partial_text_and_aborts_queued_cells(kernel, provider):
    kernel.run("%%agent -o answer\nfirst")
    kernel.interrupt()  # An interrupt of an idle kernel must not affect the next turn.
    for stop_turn in (kernel.interrupt, lambda: kernel.click("Stop")):
        provider.enqueue(MockReply(["partial text", threading.Event()]))
        execution = kernel.submit("%%agent -o answer\nlong", stop_on_error=True)
        queued_execution = kernel.submit("ran = True")
        kernel.wait_for_text("partial text")
        stop_turn()
        assert kernel.wait_for_completion(execution).error.startswith("Stopped")
        assert "partial text" in execution.markdown
        assert kernel.wait_for_completion(queued_execution).reply["status"] == "aborted"
        wait_until(lambda: kernel.try_run("pass").is_ok)
        wait_until(lambda: provider.requests[-1].is_disconnected)
        assert kernel.evaluate("answer.status") == "stopped"
        assert kernel.evaluate("answer.text") == "partial text"

    kernel.run("%%agent\nnext")
    assert provider.requests[-1].texts[:2] == ["first", "re: first"]
    assert kernel.evaluate("__import__('agsdk_notebook').current().conversation.turn_count") == 4


def test_provider_error_deletes_stale_output_variable_but_usage_error_keeps_it(kernel, provider):
    provider.enqueue('{"answer": 4}', MockError(401))
    kernel.run("%%agent --schema int -o n\n2 + 2")
    assert kernel.evaluate("n") == 4
    assert "OPENAI_API_KEY" in kernel.try_run("%%agent --schema int -o n\n3 + 3").error
    assert kernel.evaluate("'n' in globals()") is False

    # The variable survives if the failing prompt refers to it, or if the magic's line does not parse.
    kernel.run("%%agent -o turn\nHi")
    for source in ("%%agent -o turn\n{{turn}} {{misspelt}}", "%%agent -o turn --misspelt\nHi"):
        kernel.try_run(source)
        assert kernel.evaluate("'turn' in globals()") is True


def test_background_turn_updates_its_own_cell_and_can_be_stopped(kernel, provider):
    finish_reply = threading.Event()
    provider.enqueue(MockReply(["begun", finish_reply, " and done"]), MockReply([threading.Event()]))
    execution = kernel.run("%%agent --background -o answer\nslow")
    kernel.wait_for_text("begun")
    other_execution = kernel.run("print(answer.status)")
    finish_reply.set()
    kernel.wait_until(lambda: "begun and done" in execution.markdown)
    assert other_execution.stream_text == "running\n"
    assert other_execution.displays == []

    execution = kernel.run("%%agent --background\nendless")
    kernel.run("%agent stop")
    assert "Stopped" in execution.markdown


@pytest.mark.kernel
@pytest.mark.compatibility
def test_turns_from_nested_magics_and_python_share_one_chat(provider, tmp_path):
    with contextlib.closing(KernelDriver(tmp_path)) as kernel:
        kernel.run(
            "import asyncio\nfor _ in range(20): asyncio.get_running_loop().call_soon(int)\n%load_ext agsdk_notebook\n"
            "for word in 'ab': get_ipython().run_cell_magic('agent', '', word)"
        )
        assert "re: timed" in kernel.run("%%time\n%%agent\ntimed").markdown
        assert kernel.run("%%capture\n%%agent\ncaptured").displays == []
        execution = kernel.run(
            "from agsdk_notebook import current, show\nx = 7\n"
            "await current().ask('{{x}}')\nturn = await show(current().start('shown'))"
        )
        assert "re: shown" in execution.markdown
        assert provider.requests[-1].texts[::2] == ["a", "b", "timed", "captured", "7", "shown"]


def test_cells_replay_after_restart_and_chat_resumes_after_kill(provider, start_kernel):
    provider.default_reply = lambda request: f"answer {len(provider.requests)}"

    # The second kernel replays the answers of the first.
    for _ in range(2):
        kernel = start_kernel()
        kernel.run("%agent tools add view_file")
        executions = [kernel.submit(f"%%agent\nquestion {cell_id}", cell_id=cell_id) for cell_id in "abc"]
        answers = [kernel.wait_for_completion(execution).text[:8] for execution in executions]
        assert answers == ["answer 1", "answer 2", "answer 3"]
    assert "replayed from 20" in executions[0].text
    assert "1 later turn is out of the context" in kernel.run("%%agent --again\nquestion b", cell_id="b").text

    # The runtime process exits when the kernel is killed.
    child_processes = kernel.process.children(recursive=True)
    kernel.kill()
    assert child_processes
    wait_until(lambda: not any(map(is_alive, child_processes)))

    # A new kernel resumes the context that the killed kernel had.
    kernel = start_kernel()
    assert "Resumed main: 2 turns" in kernel.run("%agent resume").stream_text
    kernel.run("%%agent\nafter", cell_id="d")
    assert provider.requests[-1].texts == ["question a", "answer 1", "question b", "answer 4", "after"]
    assert len(provider.requests) == 5


def test_each_validates_input_confirms_large_job_keeps_rows_on_stop_and_scores(kernel, provider):
    # --preview and invalid input.
    kernel.run("import pandas as pd\nrows = pd.DataFrame({'n': range(1001), 'label': 'ok'})\nlabels = 'older'")
    assert "--- user ---\nn is 0" in kernel.run("%%agent --each rows --preview\nn is {{row.n}}").stream_text
    assert "would overwrite the input data" in kernel.try_run("%%agent --each rows.n -o rows\n{{row}}").error
    provider.enqueue(MockError(401))
    assert "labels is unchanged" in kernel.try_run("%%agent --each rows --limit 1 -o labels\n{{row}}").text

    # A large job sends nothing until it is confirmed.
    provider.requests.clear()
    provider.default_reply = lambda request: "ok" if int(request.last_text) < 3 else MockReply([threading.Event()])
    execution = kernel.submit("%%agent --each rows -o labels\n{{row.n}}", cell_id="a")
    kernel.wait_for_text("1,001 new requests")
    assert provider.requests == []
    kernel.submit_form("Run")

    # A stopped job keeps its completed rows.
    kernel.wait_for_text("3 of 1,001 rows · 360 tokens")
    wait_until(lambda: len(provider.requests) > 3)
    kernel.click("Stop")
    kernel.wait_for_text("already paid for")
    kernel.interrupt()
    assert not kernel.wait_for_completion(execution).is_ok
    assert kernel.evaluate("int(labels.answer.count())") == 3

    # --truth displays the score, then the result.
    kernel.run("gold = rows[['label']]")
    assert "would overwrite" in kernel.try_run("%%agent --each rows --truth answer=gold.label -o gold\n{{row}}").error
    execution = kernel.run("%%agent --each rows --limit 2 --truth answer=gold.label\n{{row.n}}")
    assert "answer agrees with gold.label in 2 of 2 rows." in execution.markdown
    assert "agrees" in execution.displays[-1]["text/html"]


@pytest.mark.slow
def test_terminal_ipython_prints_plain_text_without_control_codes(provider):
    provider.enqueue(MockReply(["plain \x1b]0;title\x07", "text"], thoughts="hmm"))
    sources = ["%load_ext agsdk_notebook", "%%agent\nHi", "%trigger every t 1h Hi"]
    code = "; ".join(f"get_ipython().run_cell({source!r})" for source in sources)
    result = subprocess.run([sys.executable, "-m", "IPython", "-c", code], capture_output=True, text=True, check=True)
    assert "plain ]0;titletext\n" in result.stdout
    assert "Triggers do not run while terminal IPython waits at its prompt" in result.stdout
    assert result.stderr.startswith("hmm\nopenai/gpt-4o · 125 tokens")
    assert "Traceback" not in result.stderr


def test_two_kernels_on_one_notebook_share_store_but_not_context(provider, start_kernel):
    kernels = [start_kernel(), start_kernel()]
    source_template = "for n in range(15): get_ipython().run_cell_magic('agent', '', f'{} {{n}}')"
    executions = [
        kernel.submit(source_template.format(prefix), cell_id="same")
        for prefix, kernel in zip("ab", kernels, strict=True)
    ]
    for kernel, execution in zip(kernels, executions, strict=True):
        assert kernel.wait_for_completion(execution).is_ok
    for request in provider.requests:
        assert len({prompt[0] for prompt in request.texts[::2]}) == 1
    kernels[0].run("usage = %agent usage --all\nfrom agsdk_notebook import session")
    assert kernels[0].evaluate("len(usage)") == 30
    assert kernels[0].evaluate("session().workspace.store.query('PRAGMA integrity_check')[0][0]") == "ok"
