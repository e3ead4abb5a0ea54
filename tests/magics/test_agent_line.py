"""The subcommands of the `%agent` line magic, in a real kernel."""

from pathlib import Path

from tests.support.provider import make_tool_call


def test_subcommands_configure_and_report_chats(kernel, provider):
    # key reads the API key from a password prompt.
    execution = kernel.submit("%agent key openai")
    assert kernel.send_stdin("sk-typed-0123456789")["password"]
    assert "sk-typed" not in kernel.wait_for_completion(execution).text
    kernel.run("%%agent\none")
    kernel.run("%%agent -c side -m gemini/other\ntwo")
    assert provider.requests[0].headers["Authorization"] == "Bearer sk-typed-0123456789"
    assert provider.requests[1].texts == ["two"]

    # budget and the status report.
    assert kernel.run("%agent budget 0.1k\n%agent").stream_text.splitlines()[1:] == [
        "chat    main (others: side)",
        "model   openai/gpt-4o",
        "tools   run_python (asks first), read_notebook (asks first), inspect (asks first), edit_cell (asks first)",
        "turns   1",
        "tokens  120 of a budget of 100",
    ]
    assert "budget" in kernel.try_run("%%agent\nthree").error

    # switch, use, fork, undo, history and usage.
    kernel.run("%agent switch side\n%agent use openai/next --temperature 0\n%agent fork copy\n%agent undo")
    kernel.run(
        "history = %agent history\nfull_history = %agent history --all\n"
        "fork_history = %agent history -c copy\nusage = %agent usage --all --total"
    )
    assert kernel.evaluate("len(history)") == 0
    assert kernel.evaluate("len(full_history)") == 2
    assert kernel.evaluate("len(fork_history)") == 2
    assert kernel.evaluate("int(usage.total_tokens[0])") == 240

    # reset keeps the model, and %cd does not move the store.
    kernel.run("%agent reset -c copy\n%cd ..")
    kernel.run("%%agent -c copy\nfour")
    assert provider.requests[-1].texts == ["four"]
    assert provider.requests[-1].body["model"] == "next"
    assert "records" in kernel.run("%agent store clear records").text
    assert "run_python" in kernel.run("%agent tools").text
    assert not Path("../.agsdk").exists()


def test_tools_subcommand_lists_notebook_tools_by_model_and_configuration(kernel, provider):
    def list_tools_after(source):
        kernel.run(f"{source}\ntools = %agent tools")
        return kernel.evaluate("tools.name.tolist()")

    assert list_tools_after("%agent use local") == []
    assert list_tools_after("%agent use openai/gpt-4o\n%agent tools remove read_notebook") == ["run_python"]
    assert list_tools_after("%agent switch other\n%agent tools remove run_python") == []
    assert list_tools_after("%agent tools add read_notebook") == ["read_notebook", "inspect", "edit_cell"]

    # A user's function overrides the notebook tool of the same name.
    provider.enqueue(make_tool_call("inspect", part="gear"), "Done.")
    kernel.run("def inspect(part: str): return f'{part} is fine'\n%agent tools add inspect")
    kernel.run("%%agent\nGo", allow_stdin=False)
    assert provider.requests[-1].tool_results == ["gear is fine"]


def test_panel_tracks_new_turns_paginates_and_searches(kernel):
    execution = kernel.run("%agent panel", cell_id="panel")
    for index in range(12):
        kernel.run(f"%%agent\n<b>question {index}")
    kernel.wait_for_text("3 to 12 of 12 turns")
    assert "&lt;b&#62;question 5" in kernel.widget_html
    kernel.wait_for_text("<b>1,440</b>")

    kernel.click("‹ Older")
    kernel.wait_for_text("1 to 2 of 12 turns")

    search_field = kernel.wait_for_widget(placeholder="Search")
    kernel.send_comm_message(search_field, {"method": "update", "state": {"value": "QUESTION 3"}})
    kernel.wait_for_text("1 to 1 of 1 turn")

    # Rerunning the cell closes the previous panel and leaves its static summary.
    widget_count = len(kernel.widgets)
    kernel.run("%agent panel", cell_id="panel")
    assert len(kernel.widgets) == widget_count
    assert "tokens 1,440" in execution.text
