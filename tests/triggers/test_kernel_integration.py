"""Triggers in a real kernel: cards, busy cells, reloads, restarts and shutdown."""

import contextlib
import http.client
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.kernels import build_patch_code, is_alive
from tests.support.provider import MockReply
from tests.support.trigger_events import post_json
from tests.support.waiting import wait_until

BUSY_LOOP_CODE = "import os\nopen('started', 'w').close()\nwhile not os.path.exists('stop'): losses[:] = [7]"
SDK_TRIGGER_CODE = """\
import asyncio
instances = []
async def greet(context):
    instances.append(1)
    try:
        await context.send('hi')
        await asyncio.Future()
    finally:
        instances.pop()
        await asyncio.sleep(0.01)
        open('cleanups', 'a').write('x')
"""


def extract_webhook_url(execution):
    return re.search(r"POST (\S+)", execution.text)[1]


@pytest.mark.compatibility
def test_trigger_fires_in_idle_or_awaiting_kernel_and_outputs_only_to_its_card(kernel, provider):
    # The trigger fires while the kernel is idle, and while a cell awaits.
    kernel.run("import asyncio\nreplies = []\ndef record_reply(turn): print('recorded'); replies.append(turn)")
    card_execution = kernel.run("%%trigger every tick 0.1 --on-reply record_reply\nHow many?")
    kernel.wait_for_text("re: How many?")
    awaiting_execution = kernel.run("target = len(replies) + 2\nwhile len(replies) < target: await asyncio.sleep(0.01)")

    # Interrupting a cell's turn does not stop the trigger.
    def make_reply(request):
        return MockReply(["part", threading.Event()]) if request.last_text == "from a cell" else "tick"

    provider.default_reply = make_reply
    agent_execution = kernel.submit("%%agent\nfrom a cell")
    kernel.wait_for_text("part")
    kernel.interrupt()
    kernel.wait_for_completion(agent_execution)
    kernel.wait_until(lambda: provider.requests[-1].last_text == "How many?")

    # The card shows the paused state and what the callback printed.
    kernel.click("Pause")
    kernel.wait_for_text("paused")
    kernel.wait_until(lambda: "paused" in card_execution.markdown)
    assert "recorded" in kernel.widget_html

    # A source's exception goes to its card too, and nothing goes to a cell's output.
    kernel.run("async def broken(context): raise KeyError('oops')\n%trigger add broken")
    kernel.wait_for_text("KeyError")
    kernel.click("Remove")
    kernel.wait_for_text("removed")
    assert awaiting_execution.displays == []
    assert "".join(execution.stream_text for execution in kernel.executions.values()) == ""

    # Removal by the magic updates the card's saved output.
    kernel.run("%trigger remove tick")
    kernel.wait_until(lambda: "removed" in card_execution.text)


def test_sdk_trigger_has_one_instance_after_reload_and_is_cleaned_up_at_shutdown(kernel):
    # Redefinition and %reload_ext each replace the running instance and its card.
    kernel.run(SDK_TRIGGER_CODE)
    for code in ("%trigger add greet", "%trigger add greet", "%reload_ext agsdk_notebook\n%trigger add greet"):
        kernel.run(code)
        # An instance that is replaced before its first step never enters its `try` block.
        wait_until(lambda: kernel.evaluate("len(instances)") == 1)
    kernel.wait_for_text("re: hi")
    assert kernel.evaluate("len(instances)") == 1
    assert sum(state.get("description") == "Remove" for state in kernel.widgets.values()) == 1
    assert "re: text" in kernel.run("%trigger test greet --data '\"text\"'").markdown

    # The panel shows a second card.
    kernel.run("%agent tools add view_file")
    kernel.run("%%agent\nStart the runtime.")
    kernel.run("%trigger panel")
    assert kernel.widget_html.count("<b>greet</b>") == 2

    # Shutdown runs the last instance's `finally` block and terminates the runtime.
    kernel.run(build_patch_code("agsdk_notebook.notebook.event_loop._CLEANUP_TIMEOUT_SECONDS", "60"))
    child_processes = kernel.process.children(recursive=True)
    kernel.close()
    assert Path("cleanups").read_text() == "xxx"
    assert child_processes
    assert not any(map(is_alive, child_processes))
    assert not list(Path(".agsdk/runtimes").iterdir())


def test_blocking_cell_defers_webhook_runs_but_not_while_busy_runs(kernel, provider):
    def list_prompts():
        return [request.last_text for request in provider.requests]

    kernel.run("losses = [1]\nreplies = []\nrecord_reply = replies.append")
    kernel.run('%trigger every busy 0.1 "busy {{losses}}" --while-busy --on-reply record_reply')
    url = extract_webhook_url(kernel.run('%trigger webhook hook /hook "hook" --open --port 0'))

    # During the cell, the webhook's event is accepted, but only the --while-busy trigger runs.
    blocking_execution = kernel.submit(BUSY_LOOP_CODE)
    wait_until(lambda: Path("started").exists())
    kernel.wait_for_text("re: busy &#91;7]")
    assert post_json(url, {}) == 202
    wait_until(lambda: list_prompts().count("busy [7]") >= 6)
    assert "hook" not in list_prompts()

    # After the cell, the webhook's event and the deferred callbacks run.
    Path("stop").touch()
    kernel.wait_for_completion(blocking_execution)
    wait_until(lambda: "hook" in list_prompts())
    wait_until(lambda: kernel.evaluate("sum(turn.text == 're: busy [7]' for turn in replies)") >= 5)
    assert "re: busy" in kernel.run("%trigger test busy").markdown


def test_every_accepted_webhook_event_runs_once_after_kernel_is_killed(provider, start_kernel):
    definition_code = '%trigger webhook hook /hook "{{body.n}}" --open --port 0'
    accepted_indexes = []
    kernel = start_kernel()
    url = extract_webhook_url(kernel.run(definition_code))

    def send_event(index):
        with contextlib.suppress(OSError, http.client.HTTPException):
            if post_json(url, {"n": index}) == 202:
                accepted_indexes.append(index)

    with ThreadPoolExecutor(16) as pool:
        pool.map(send_event, range(500))
        wait_until(lambda: len(accepted_indexes) >= 250)
        kernel.process.kill()
    kernel.kill()

    kernel = start_kernel()
    kernel.run(definition_code)
    wait_until(lambda: kernel.run("runs = %trigger runs") and kernel.evaluate("set(runs.status)") == {"done"})
    replies = kernel.evaluate("runs.reply.tolist()")
    assert {f"re: {index}" for index in accepted_indexes} <= set(replies)
    assert len(replies) == len(set(replies))


def test_trigger_runs_do_not_break_replay_and_forked_pool_does_not_retain_port(provider, start_kernel):
    def run_all_cells(kernel):
        kernel.run("%trigger every t 0.05 Tick")
        kernel.wait_for_text("re: Tick")
        kernel.run("%%agent\nQuestion", "a")
        kernel.run("%trigger pause t")
        assert "paused" in kernel.run("%trigger every t 0.05 Tick").text

    # The second kernel replays the cell's turn, whose context has none of the trigger's runs.
    kernel = start_kernel()
    run_all_cells(kernel)
    kernel.close()
    kernel = start_kernel()
    run_all_cells(kernel)
    assert [request.texts for request in provider.requests if request.last_text == "Question"] == [["Question"]]

    # The runs are in the trigger's dedicated chat.
    kernel.run("%%agent -c t\nWhy?", "b")
    assert provider.requests[-1].texts[-3:] == ["Tick", "re: Tick", "Why?"]

    # A webhook's port can be bound again while a forked child process is alive.
    port = re.search(r":(\d+)/h", kernel.run("%trigger webhook h /h Hi --port 0").text)[1]
    kernel.run("import multiprocessing\npool = multiprocessing.get_context('fork').Pool(1)\npool.apply(int)")
    kernel.run(f"%trigger remove h\n%trigger webhook h /h Hi --port {port}")


def test_loading_many_triggers_displays_paginated_panel(kernel):
    entries = [{"name": f"t{index}", "type": "cron", "schedule": "@yearly", "prompt": "Hi"} for index in range(25)]
    Path("many.json").write_text(json.dumps({"triggers": entries}))
    kernel.run("%trigger load many.json")
    kernel.click("Next ›")
    kernel.wait_for_text("11 to 20 of 25 triggers")
    kernel.wait_until(lambda: "<b>t10</b>" in kernel.widget_html and "<b>t9</b>" not in kernel.widget_html)


def test_schema_option_takes_type_expression(kernel, provider):
    provider.default_reply = '{"answer": ["low", "high"]}'
    kernel.run("values = []\ndef record_value(turn): values.append(turn.value)")
    kernel.run("""%trigger cron rate @yearly Rate --schema 'list[Literal["low", "high"]]' --on-reply record_value""")
    kernel.run("%trigger test rate")
    assert kernel.run("print(values)").text.strip() == "[['low', 'high']]"
