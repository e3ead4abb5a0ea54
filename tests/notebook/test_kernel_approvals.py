"""Approval and question forms in a real kernel."""

from tests.support.documents import make_python_call
from tests.support.provider import make_tool_call


def test_approve_deny_and_always_buttons_control_run_python(provider, protocol, start_kernel):
    kernel = start_kernel()
    kernel.try_run("private = 41\n1 / 0")
    input_count, output_count = kernel.evaluate("(len(In), len(Out))")
    provider.enqueue(
        make_python_call("print('out')\nprivate + 1"),
        make_python_call("denied = 1 # \u202e"),
        make_python_call("a = 1"),
        make_python_call("{}['k']"),
        "Done.",
    )
    execution = kernel.submit("%%agent\nGo", cell_id="a")
    kernel.wait_for_text("Run this code in your kernel?")
    assert "private" not in str(provider.requests[0].body)
    kernel.submit_form("Approve")
    kernel.wait_for_text("&#92;u202e")
    kernel.submit_form("Deny")
    kernel.submit_form("Always")
    assert kernel.wait_for_completion(execution).is_ok

    # The model receives the result of each call.
    approved_result, denied_result, always_result, failed_result = provider.requests[-1].tool_results
    assert approved_result == "out\n42"
    assert denied_result.startswith("Error: Denied by the user")
    assert always_result == "(no output)"
    assert failed_result == "Error:   in <module>, line 1: {}['k']\nKeyError: 'k'"

    # The calls' output appears only in the turn's own output.
    assert execution.stream_text == ""
    assert execution.tracebacks == []
    assert "out\n42" in execution.markdown

    # IPython's history gains only the prompt cell and the next evaluate(), and sys.last_type is unchanged.
    assert kernel.evaluate("len(In)") == input_count + 2
    assert kernel.evaluate("len(Out)") == output_count
    assert kernel.evaluate("'denied' in globals()") is False
    assert kernel.evaluate("a") == 1
    assert kernel.evaluate("__import__('sys').last_type.__name__") == "ZeroDivisionError"


def test_call_is_denied_without_stdin_and_uses_input_prompt_without_cell_id(kernel, provider):
    provider.enqueue(make_python_call("x = 1"), "No.", make_python_call("x = 2"), "Yes.")
    assert "`%agent allow run_python`" in kernel.run("%%agent\nGo", cell_id="a", allow_stdin=False).text
    assert kernel.evaluate("'x' in globals()") is False

    execution = kernel.submit("%%agent\nAgain")
    assert "x = 2" in kernel.send_stdin("y")["prompt"]
    assert kernel.wait_for_completion(execution).is_ok
    assert kernel.evaluate("x") == 2


def test_stored_approval_applies_once_per_kernel(provider, start_kernel):
    def get_reply(request):
        return "Done." if request.messages[-1][0] == "tool" else make_python_call("ran = True")

    provider.default_reply = get_reply
    kernel = start_kernel()
    execution = kernel.submit("%%agent\nGo", cell_id="a")
    kernel.submit_form("Approve")
    kernel.wait_for_completion(execution)

    # A new kernel replays the turn and runs the call without a form.
    kernel = start_kernel()
    kernel.run("%%agent\nGo", cell_id="a")
    assert kernel.evaluate("ran") is True
    assert len(provider.requests) == 2

    # A second run in that kernel shows the form, which closes when the turn is stopped.
    for cell_id, stop_turn in (("a", kernel.interrupt), ("another cell", lambda: kernel.click("Stop"))):
        execution = kernel.submit("%%agent\nGo", cell_id=cell_id)
        kernel.wait_for_widget(description="Approve")
        stop_turn()
        assert kernel.wait_for_completion(execution).error.startswith("Stopped")
        assert kernel.widget_html == ""


def test_ask_question_tool_shows_form_and_returns_its_answers(kernel, provider):
    kernel.run(
        "from google.antigravity import LocalAgentConfig, types\n"
        "config = LocalAgentConfig(capabilities=types.CapabilitiesConfig(enabled_tools=['ask_question']))\n"
        "%agent config config"
    )
    questions = [
        {"question": text, "options": ["Red", "Blue"], "is_multi_select": False} for text in ("Colour?", "Name?")
    ]
    provider.enqueue(make_tool_call("ask_question", questions=questions), "Thanks.")
    execution = kernel.submit("%%agent\nAsk me", cell_id="a")
    kernel.submit_form("Blue")
    kernel.wait_for_text("Name?")
    kernel.fill("Ultramarine")
    text_field = kernel.wait_for_widget(continuous_update=False)
    kernel.send_comm_message(text_field, {"method": "custom", "content": {"event": "submit"}})
    assert kernel.wait_for_completion(execution).is_ok
    assert "A1: Blue" in provider.requests[1].last_text
    assert "Ultramarine" in provider.requests[1].last_text
