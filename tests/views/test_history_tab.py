"""The rows and the search of the panel's History tab."""

from agsdk_notebook.views.history_tab import HistoryTab


def search_history(chat, query):
    tab = HistoryTab(chat.workspace.credentials.redact)
    tab.search_query = query
    return tab.render_page(chat.transcript)[1]


async def test_search_finds_turn_that_is_out_of_the_context_and_marks_only_that_one(chat):
    await chat.ask("First question")
    await chat.ask("Last question")
    await chat.undo()

    assert "out of the context</span> <b>Last question" in search_history(chat, "last")
    assert "out of the context" not in search_history(chat, "first")


async def test_search_without_match_says_so_and_escapes_the_query(chat):
    await chat.ask("Hi")

    assert search_history(chat, "<b>") == "<p>No turn contains “&lt;b&#62;”.</p>"
