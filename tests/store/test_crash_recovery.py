"""What a new kernel recovers from the store after a kernel dies during a turn or a table job."""

import contextlib
import sqlite3
import threading
from pathlib import Path

from agsdk_notebook.store.database import Store
from agsdk_notebook.store.usage_report import build_usage_report
from tests.support.provider import MockReply, make_tool_call
from tests.support.waiting import wait_until

TOKENS_PER_REQUEST = 120


def sum_stored_tokens():
    report = build_usage_report(Path.cwd(), Path(".agsdk").absolute())
    return sum(total.usage.total_tokens or 0 for total in report.totals_by_group.values())


def test_kernel_killed_during_turn_keeps_completed_tool_calls_usage_and_replies(provider, start_kernel):
    add_tool_code = "def pay(n: int): return f'paid {n}'\n%agent tools add pay"
    kernel = start_kernel()
    kernel.run(add_tool_code)
    provider.enqueue(*(make_tool_call("pay", n=index) for index in range(11)), MockReply([threading.Event()]))
    kernel.submit("%%agent\nPay them all.", cell_id="a")
    wait_until(lambda: len(provider.requests) == 12)
    kernel.kill()

    # The usage and the history contain the 11 completed requests.
    kernel = start_kernel()
    kernel.run(f"{add_tool_code}\n%agent resume\nusage = %agent usage\nhistory = %agent history")
    assert kernel.evaluate("usage.status.tolist()") == ["stopped"]
    assert kernel.evaluate("usage.total_tokens.tolist()") == [11 * TOKENS_PER_REQUEST]
    assert kernel.evaluate("history.result.dropna().tolist()") == [f"paid {index}" for index in range(11)]

    # The next turn's context contains their tool results.
    kernel.run("%%agent\nWhich are paid?", cell_id="b")
    assert len(provider.requests[-1].tool_results) == 11

    # A rerun sends only the request that was in flight.
    kernel.run("%%agent\nPay them all.", cell_id="a")
    assert len(provider.requests) == 14
    assert len(provider.requests[-1].tool_results) == 11


async def test_tool_result_is_stored_before_the_next_request_is_sent(chat, provider, monkeypatch):
    def pay():
        return "receipt 7"

    def report_stored_result(request):
        with contextlib.closing(sqlite3.connect(chat.workspace.store.path)) as connection:
            return "stored" if any("receipt 7" in line for line in connection.iterdump()) else "not stored"

    # The scheduled flush races with the request, so it must not be the only one.
    monkeypatch.setattr(Store, "_schedule_flush", lambda store, delay_seconds: None)
    provider.enqueue(make_tool_call("pay"), report_stored_result)
    chat.tools.add(pay)
    turn = await chat.ask("Pay")
    assert turn.text == "stored"


def test_kernel_exit_in_tool_distinguishes_started_call_from_pending_call(provider, start_kernel):
    kernel = start_kernel()
    kernel.run("import os\ndef crash(): os._exit(1)\n%agent tools add crash")
    provider.enqueue(MockReply(tool_calls=[("crash", {}), ("crash", {})]))
    kernel.submit("%%agent\nGo")
    wait_until(lambda: not kernel.manager.is_alive())

    kernel = start_kernel()
    kernel.run("%agent resume")
    kernel.run("%%agent\nWhat happened?")
    started_result, pending_result = provider.requests[-1].tool_results
    assert "may have run" in started_result
    assert "before this call was made" in pending_result


def test_kernel_killed_during_table_job_keeps_completed_rows_and_usage(provider, start_kernel):
    row_count = 300
    completed_count = 207
    concurrency = 8
    rows_code = f"rows = list(range({row_count}))"
    job_code = f"%%agent --each rows --concurrency {concurrency} -o labels\n" + "{{row}}"

    def reply_or_stall(request):
        return "ok" if int(request.last_text) < completed_count else MockReply([threading.Event()])

    provider.default_reply = reply_or_stall
    kernel = start_kernel()
    kernel.run(rows_code)
    kernel.submit(job_code)
    # The concurrency adapts to the latency, so the number of stalled requests varies.
    wait_until(lambda: len(provider.requests) > completed_count)
    wait_until(lambda: sum_stored_tokens() == completed_count * TOKENS_PER_REQUEST)
    kernel.kill()

    # The provider can still receive a request of the killed kernel, so the new kernel has an API key of its own.
    provider.default_reply = "ok"
    kernel = start_kernel(OPENAI_API_KEY="sk-second-kernel")
    kernel.run(f"{rows_code}\nusage = %agent usage --all")
    assert kernel.evaluate("usage.total_tokens.tolist()") == [completed_count * TOKENS_PER_REQUEST]
    kernel.run(job_code)
    new_requests = [request for request in provider.requests if "second" in request.headers.get("Authorization", "")]
    assert sorted(int(request.last_text) for request in new_requests) == list(range(completed_count, row_count))


async def test_only_the_rows_in_flight_are_unstored_when_a_request_is_sent(chat, provider):
    concurrency = 4
    unstored_counts = []

    def count_unstored_rows(request):
        with contextlib.closing(sqlite3.connect(chat.workspace.store.path)) as connection:
            (stored_count,) = connection.execute("SELECT count(*) FROM replies").fetchone()
        unstored_counts.append(len(unstored_counts) + 1 - stored_count)
        return "ok"

    provider.default_reply = count_unstored_rows
    await chat.each(list(range(60)), "{{row}}", concurrency=concurrency)
    assert len(unstored_counts) == 60
    assert max(unstored_counts) <= concurrency
