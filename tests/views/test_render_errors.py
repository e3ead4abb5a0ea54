"""An exception in a view neither fails the turn nor hides its answer."""

from tests.support.kernels import build_patch_code


async def test_exception_in_callback_adds_note_and_turn_completes(session, chat):
    session.workspace.callbacks.append(lambda: 1 / 0)
    turn_run = chat.start("Hi")
    turn_run.turn.callbacks.append(lambda: turn_run.turn.text and 1 / 0)
    turn_run.on_end.append(lambda: 1 / 0)
    turn = await turn_run
    assert turn.status == "done"
    assert turn.text == "re: Hi"
    assert "ZeroDivisionError" in turn.notes[0]


def test_exception_in_markdown_parser_falls_back_to_plain_text(kernel):
    kernel.run("%%agent\nImport the views.")
    kernel.run(build_patch_code("agsdk_notebook.markdown.parse", "None"))
    execution = kernel.run("%%agent\nHi")
    assert execution.text == "re: Hi"
    assert kernel.widget_html == ""
