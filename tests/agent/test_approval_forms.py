"""Approving, editing and denying tool calls in a kernel, and replaying those decisions."""

from pathlib import Path

import pytest

from tests.support.documents import make_python_call
from tests.support.kernels import WIDGET_MIME_TYPE, build_patch_code

UNATTENDED_DENIAL_NOTE = "no user is available to approve it"


def test_edit_denial_and_approve_all_replay_once_per_kernel_and_only_for_their_turn(saved_notebook, provider):
    # Edit the first call, deny the second with a note, and approve the rest.
    proposals = ["log = ['proposed']", "log = 'denied'", "log.append(1)", "log.append(2)"]
    provider.enqueue(*map(make_python_call, proposals), "Done.")
    kernel = saved_notebook.kernel
    cell = saved_notebook.add_cell("%%agent\nGo")
    execution = saved_notebook.submit(cell)
    kernel.submit_form("Edit")
    kernel.submit_form("Back")
    kernel.submit_form("Edit")
    kernel.fill("log = ['edited']", value="log = ['proposed']")
    kernel.submit_form("Run")
    kernel.fill("Append instead", value="")
    kernel.submit_form("Deny")
    kernel.submit_form("Approve all in this turn")
    assert kernel.wait_for_completion(execution).is_ok
    edited_result, denied_result, *_ = provider.requests[-1].tool_results
    assert "This ran in its place:\n```python\nlog = ['edited']" in edited_result
    assert denied_result == "Error: Denied by the user, who says: Append instead"
    assert execution.markdown.count("edited by the user") == 1
    assert "proposed" not in execution.markdown
    assert kernel.evaluate("log") == ["edited", 1, 2]

    # A new kernel replays the decisions without a form, whether or not the tool is allowed.
    for setup_code in ("", "%agent allow run_python"):
        saved_notebook.restart_kernel()
        kernel = saved_notebook.kernel
        kernel.run(setup_code)
        assert "no tokens spent" in saved_notebook.run(cell, allow_stdin=False).text
        assert kernel.evaluate("log") == ["edited", 1, 2]

    # A second replay in the same kernel runs the edited call, and opens a form for the denied one.
    execution = saved_notebook.submit(cell)
    # Wait for this execution's widget, since the previous replay's Stop button may still be open.
    kernel.wait_until(lambda: any(WIDGET_MIME_TYPE in display for display in execution.displays))
    kernel.wait_for_text("denied")
    assert kernel.wait_for_widget(description="Deny")
    kernel.click("Stop")
    kernel.wait_for_completion(execution)
    assert kernel.evaluate("log") == ["edited"]

    # "Approve all in this turn" does not cover the next turn.
    provider.enqueue(make_python_call("log = 'next turn'"), "Done.")
    saved_notebook.restart_kernel()
    assert UNATTENDED_DENIAL_NOTE in saved_notebook.run("%%agent\nMore", allow_stdin=False).text


def test_console_prompt_accepts_a_note_an_option_number_or_an_edit(kernel, provider):
    provider.enqueue(make_python_call("x = 1"), make_python_call("x = 2"), make_python_call("x = 3"), "Done.")
    execution = kernel.submit("%%agent\nGo")
    assert "[2] Always [3] Deny" in kernel.send_stdin("use y")["prompt"]
    for line in ("3", "edit", "x = 4"):
        kernel.send_stdin(line)
    assert kernel.wait_for_completion(execution).is_ok
    tool_results = provider.requests[-1].tool_results
    assert tool_results[0].endswith("user, who says: use y")
    assert tool_results[1].endswith("Do not try it again.")
    assert kernel.evaluate("x") == 4


def test_edit_and_denial_apply_when_the_reply_is_replayed_in_another_cell(saved_notebook, provider):
    provider.enqueue(make_python_call("log = ['proposed']"), make_python_call("log = 'denied'"), "Done.")
    kernel = saved_notebook.kernel
    cell = saved_notebook.add_cell("%%agent\nGo")
    execution = saved_notebook.submit(cell)
    kernel.submit_form("Edit")
    kernel.fill("log = ['edited']", value="log = ['proposed']")
    kernel.submit_form("Run")
    kernel.submit_form("Deny")
    kernel.wait_for_completion(execution)
    saved_notebook.delete_cell(cell)
    kernel.run("del log\n%agent allow run_python")
    assert UNATTENDED_DENIAL_NOTE in saved_notebook.run("%%agent\nGo", allow_stdin=False).text
    assert kernel.evaluate("log") == ["edited"]


def test_form_ignores_a_click_within_the_debounce_interval(kernel, provider):
    kernel.run(build_patch_code("agsdk_notebook.views.widgets._DOUBLE_CLICK_INTERVAL_SECONDS", "600"))
    provider.enqueue(make_python_call("has_run = True"))
    execution = kernel.submit("%%agent\nGo", "cell")
    kernel.click("Approve", skip_debounce=True)
    kernel.click("Stop")
    assert not kernel.wait_for_completion(execution).is_ok
    assert kernel.evaluate("'has_run' in globals()") is False


@pytest.mark.compatibility
def test_approval_does_not_apply_to_the_same_call_under_another_prompt(saved_notebook, provider):
    payment_call = make_python_call("open('ledger', 'a').write('paid;')")
    provider.enqueue(payment_call, "Done.", payment_call, "Done again.")
    cell = saved_notebook.add_cell("%%agent\nBook the payment")
    execution = saved_notebook.submit(cell)
    saved_notebook.kernel.submit_form("Approve")
    saved_notebook.kernel.wait_for_completion(execution)
    saved_notebook.restart_kernel()
    cell.source = "%%agent\nWas it booked? Change nothing."
    saved_notebook.run(cell, allow_stdin=False)
    assert len(provider.requests) == 4
    assert Path("ledger").read_text() == "paid;"
