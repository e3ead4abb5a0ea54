"""The scope of the user's consent to `read_notebook`."""

from tests.support.provider import make_tool_call

READ_OUTLINE_CALL = make_tool_call("read_notebook")
NO_USER_NOTE = "was denied because no user is available to approve it"


def test_consent_applies_to_one_notebook_and_provider_and_not_to_triggers(saved_notebook, provider, tmp_path):
    def is_read_denied(source):
        execution = saved_notebook.run(saved_notebook.add_and_save(source), allow_stdin=False)
        tool_result = provider.requests[-1].last_text
        assert ("private" in tool_result) != ("`%agent allow read_notebook`" in execution.text)
        return tool_result.startswith("Error: Denied")

    provider.default_reply = lambda request: "Done." if request.messages[-1][0] == "tool" else READ_OUTLINE_CALL
    saved_notebook.run("private = 1")
    assert is_read_denied("%%agent\nA")

    # Permanent consent is not written to the notebook file, survives a restart, and covers one provider.
    execution = saved_notebook.submit(saved_notebook.add_cell("%%agent\nB"))
    saved_notebook.kernel.submit_form("Always for this notebook")
    saved_notebook.kernel.wait_for_completion(execution)
    saved_notebook.save()
    assert "reading" not in saved_notebook.path.read_text()
    saved_notebook.restart_kernel()
    assert not is_read_denied("%%agent\nC")
    assert is_read_denied("%%agent -c other -m gemini/gemini-3.8-flash\nD")

    # A trigger does not inherit it, and some tools cannot be allowed at all.
    provider.enqueue("No tool is available.")
    saved_notebook.kernel.run('%trigger every look 1h "Look" --fresh\n%trigger test look')
    assert provider.requests[-1].tool_names == []
    for source, expected_message in {
        '%trigger webhook hook /hook "Hi" --allow inspect': "receives untrusted input",
        '%trigger every t 1h "Hi" --allow edit_cell': "cannot be allowed",
        "%agent allow edit_cell": "cannot be allowed",
    }.items():
        assert expected_message in saved_notebook.kernel.try_run(source).error

    # A copy of the notebook does not inherit it.
    saved_notebook.path = tmp_path / "copy.ipynb"
    saved_notebook.save()
    saved_notebook.restart_kernel()
    assert is_read_denied("%%agent\nE")


def test_single_approval_does_not_extend_to_another_provider_or_prompt(saved_notebook, provider):
    saved_notebook.run("print('salary', 91000)")
    provider.enqueue(READ_OUTLINE_CALL, "Read.")
    prompt_cell = saved_notebook.add_and_save("%%agent\nLook")
    execution = saved_notebook.submit(prompt_cell)
    saved_notebook.kernel.submit_form("Approve")
    saved_notebook.kernel.wait_for_completion(execution)

    # The tool result stays in the context only for models of the same provider.
    saved_notebook.run("%%agent -m gemini/gemini-3.8-flash\nAnd?")
    assert "91000" not in str(provider.requests[-1].body)
    saved_notebook.run("%%agent -m openai/gpt-4o-mini\nAnd?")
    assert "91000" in str(provider.requests[-1].body)

    # After a restart, a different prompt in the same cell needs a new approval.
    saved_notebook.restart_kernel()
    prompt_cell.source = "%%agent\nAnother question"
    provider.enqueue(READ_OUTLINE_CALL, "Not read.")
    assert NO_USER_NOTE in saved_notebook.run(prompt_cell, allow_stdin=False).text


def test_replayed_approval_does_not_send_changed_cells(saved_notebook, provider):
    data_cell = saved_notebook.add_cell("")
    prompt_cell = saved_notebook.add_cell("%%agent\nLook")

    def submit_prompt_in_new_kernel(cell_output, **options):
        saved_notebook.restart_kernel()
        data_cell.source = f"print({cell_output!r})"
        saved_notebook.run(data_cell)
        saved_notebook.save()
        return saved_notebook.submit(prompt_cell, **options)

    def click_and_wait(label, execution):
        saved_notebook.kernel.click(label)
        saved_notebook.kernel.wait_for_completion(execution)

    provider.enqueue(READ_OUTLINE_CALL)
    click_and_wait("Approve", submit_prompt_in_new_kernel("public"))

    # The changed cell is sent neither by an unattended run nor after a stopped one.
    execution = submit_prompt_in_new_kernel("private", allow_stdin=False)
    assert NO_USER_NOTE in saved_notebook.kernel.wait_for_completion(execution).text
    execution = submit_prompt_in_new_kernel("private")
    saved_notebook.kernel.wait_for_widget(description="Deny")
    click_and_wait("Stop", execution)
    saved_notebook.run("%%agent\nGo on")
    assert "private" not in str([request.body for request in provider.requests])

    # A new approval sends it.
    click_and_wait("Approve", submit_prompt_in_new_kernel("allowed"))
    assert "allowed" in provider.requests[-1].last_text
