"""The `edit_cell` tool when no frontend is connected."""

import pytest

from agsdk_notebook.agent.tool import ToolFailure
from agsdk_notebook.notebook.tools.edit_cell import _resolve_new_source
from agsdk_notebook.values.notebook_cells import NotebookCell
from tests.support.documents import make_python_call
from tests.support.provider import make_tool_call

READ_OUTLINE_CALL = make_tool_call("read_notebook")
CELL_WITH_SECRETS = NotebookCell(1, "a", "code", "key='AAA',\nkey='BBB',\nx = 1")


def redact(text):
    return text.replace("AAA", "[secret]").replace("BBB", "[secret]")


def test_accepted_edit_without_frontend_inserts_one_new_cell(saved_notebook, provider):
    saved_notebook.run("import os\nos.environ['API_TOKEN'] = 'tok-0123456789abc'\nprice = 1")
    new_source = "import os\nos.environ['API_TOKEN'] = '[secret]'\nprice = 2"
    edit_call = make_tool_call("edit_cell", cell=1, new_source=new_source)
    secret_edit_call = make_tool_call("edit_cell", cell=1, new_source="key = '[secret]'")
    provider.enqueue(edit_call, READ_OUTLINE_CALL, secret_edit_call, edit_call, edit_call, "Done.")
    saved_notebook.kernel.run("%agent allow read_notebook run_python")
    prompt_cell = saved_notebook.add_and_save("%%agent\nFix it")
    execution = saved_notebook.submit(prompt_cell)

    # The diff is redacted, and the inserted cell has the real secret.
    saved_notebook.kernel.wait_for_text("+price = 2")
    assert "tok-0123" not in saved_notebook.kernel.widget_html
    saved_notebook.kernel.submit_form("Accept")
    saved_notebook.kernel.wait_for_completion(execution)
    assert execution.new_cells == [new_source.replace("[secret]", "tok-0123456789abc")]

    # The other three edits are refused, and no edit is executed.
    unread_result, _, secret_result, accepted_result, second_result = provider.requests[-1].tool_results
    assert "have not read" in unread_result
    assert "cannot see" in secret_result
    assert "in a new cell below" in accepted_result
    assert "no page is open" in second_result
    assert saved_notebook.kernel.evaluate("price") == 1

    # A replay inserts nothing.
    provider.default_reply = make_python_call("never = 1")
    assert saved_notebook.run(prompt_cell).new_cells == []


def test_edit_of_changed_cell_is_refused_although_another_chat_read_it(saved_notebook, provider):
    cell = saved_notebook.add_cell("rate = 1")
    saved_notebook.run(cell)
    saved_notebook.kernel.run("%agent allow read_notebook")
    provider.enqueue(READ_OUTLINE_CALL, "Read.", "Seen.", make_tool_call("edit_cell", cell=1, new_source="rate = 1.0"))
    saved_notebook.run(saved_notebook.add_and_save("%%agent\nLook"))
    cell.source = "rate = 5"
    saved_notebook.run(saved_notebook.add_and_save("%%agent -c other --cells all\nAnything odd?"))
    saved_notebook.run("%%agent\nMake it a float", allow_stdin=False)
    assert "has changed since" in provider.requests[-1].last_text


def test_edit_restores_redacted_lines_in_order():
    proposed_source = CELL_WITH_SECRETS.format_source(redact) + "0"
    assert _resolve_new_source(CELL_WITH_SECRETS, proposed_source, redact) == "key='AAA',\nkey='BBB',\nx = 10"


def test_edit_with_ambiguous_redacted_line_is_refused():
    with pytest.raises(ToolFailure, match="cannot see"):
        _resolve_new_source(CELL_WITH_SECRETS, "key='[secret]',", redact)


def test_markdown_edit_preserves_embedded_images_and_html():
    source = "A tpyo ![a](data:image/png;base64,QQ) <b>and</b> ![a](data:image/png;base64,RR) ![c](attachment:c.png)"
    cell = NotebookCell(1, "a", "markdown", source)
    proposed_source = cell.format_source(redact).replace("tpyo", "typo")
    assert _resolve_new_source(cell, proposed_source, redact) == source.replace("tpyo", "typo")
