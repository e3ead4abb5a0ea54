"""Finding and answering the forms of a running cell."""

import contextlib
import html
import re


def find_form(kernel):
    """Return the code and the button labels of the open form, or None if no form is open."""
    for state in kernel.widgets.values():
        if "ag-question" in state.get("_dom_classes", ()):
            with contextlib.suppress(KeyError):  # A form's widgets are closed one at a time.
                return _read_form(kernel, state)
    return None


def _read_form(kernel, state):
    question, *_, controls = _get_children(kernel, state)
    code_block = re.search(r"(?s)<pre.*</pre>", question["value"])
    code = html.unescape(re.sub(r"<[^>]*>", "", code_block[0])).strip() if code_block else ""
    labels = [control["description"] for control in _get_children(kernel, controls)]
    return {"code": code, "buttons": [label for label in labels if label]}


def answer_forms(kernel, answers):
    """Answer consecutive forms. Each answer is a list: a button label, then an optional note or edited code."""
    for label, *typed in answers:
        form = kernel.wait_until(lambda: find_form(kernel))
        if label == "Edit":
            kernel.submit_form("Edit")
            kernel.fill(typed[0], value=form["code"])
            kernel.submit_form("Run")
        else:
            if typed:
                kernel.fill(typed[0], value="")
            kernel.submit_form(label)


def approve_forms(kernel, execution):
    """Click Approve on every form until `execution` ends, and return those forms."""
    forms = []
    while True:
        kernel.wait_until(lambda: (execution.reply and execution.is_idle) or find_form(kernel))
        if execution.reply and execution.is_idle:
            return forms
        forms.append(find_form(kernel))
        assert "Approve" in forms[-1]["buttons"], f"unexpected form: {forms[-1]}"
        kernel.submit_form("Approve")


def _get_children(kernel, state):
    return [kernel.widgets[child.removeprefix("IPY_MODEL_")] for child in state["children"]]
