"""Trigger cards, `%trigger panel` and `%agent panel` in JupyterLab."""

import re

import ipykernel
import pytest
from playwright.sync_api import expect

from tests.support.kernels import build_patch_code
from tests.support.lab import BROWSER_TEST_MARKS
from tests.support.provider import MockError, MockReply

pytestmark = BROWSER_TEST_MARKS


class ButtonClock:
    """Replaces the clock with which a kernel's buttons detect double clicks. Its time is the size of a file."""

    def __init__(self, path):
        self._path = path
        path.touch()
        clock_code = f"types.SimpleNamespace(monotonic=lambda: os.path.getsize({str(path)!r}))"
        self.setup_code = "import os, types\n" + build_patch_code("agsdk_notebook.views.widgets.time", clock_code)

    def advance_one_second(self):
        with self._path.open("a") as file:
            file.write(".")


@pytest.fixture
def button_clock(tmp_path):
    return ButtonClock(tmp_path / "clock")


def click_button(card, name):
    card.get_by_role("button", name=name, exact=True).click()


def build_blocking_code(release_path):
    """Return the source of a cell that prints "blocking" and then runs until `release_path` exists."""
    # ipykernel 6 reads no message while its event loop is blocked, so the cell must yield to the loop there.
    sleep_code = "time.sleep(0.01)" if ipykernel.version_info >= (7,) else "await asyncio.sleep(0.01)"
    return f"import asyncio, os, time\nprint('blocking')\nwhile not os.path.exists({str(release_path)!r}): {sleep_code}"


def test_card_keeps_height_and_scroll_position_and_syncs_to_other_tab_and_saved_file(lab, lab_provider, button_clock):
    lab_provider.enqueue("Short.", "Line.\n\n" * 30 + "Second.", "Line.\n\n" * 30 + "Third.")
    lab.create_notebook(button_clock.setup_code + '%trigger every report 1h "Report" --fresh')
    lab.run_all(wait=True)
    lab.wait_for_announcement()
    output = lab.get_output_area(1)
    card = output.locator(".ag-card")
    expect(card).to_contain_text(re.compile(r"working · 0 runs · next .*\d [A-Z+-]\S+ · as of 20"))
    initial_height = output.bounding_box()["height"]
    lab.save()

    # New replies change neither the card's height nor its scroll position.
    for reply in ("Short.", "Second.", "Third."):
        card.locator(".ag-body").evaluate("body => { body.scrollTop = 100 }")
        button_clock.advance_one_second()
        click_button(card, "Run now")
        expect(card).to_contain_text(reply)
        assert output.bounding_box()["height"] == initial_height
    assert card.locator(".ag-body").evaluate("body => body.scrollTop") == 100

    # The buttons work after a reload, and a second tab shows their effect. A double click toggles Pause once.
    lab.reload()
    second_tab = lab.open_background_tab()
    second_tab_card = lab.get_output_area(1, second_tab).locator(".ag-card")
    card.get_by_role("button", name="Pause").dblclick()
    expect(second_tab_card).to_contain_text("paused · 3 runs")
    click_button(card, "Remove")
    expect(second_tab_card).to_contain_text("removed")
    assert output.bounding_box()["height"] == initial_height
    second_tab.close()

    # The saved file shows the final state without a kernel.
    expect(output.locator(".jp-RenderedMarkdown")).to_contain_text("removed")
    lab.save()
    lab.close_notebook()
    lab.open_notebook()
    reopened_output = lab.get_output_area(1)
    expect(reopened_output.get_by_text(re.compile("removed · 3 runs · as of 20"))).to_be_visible()
    expect(reopened_output.get_by_text("Third.")).to_be_visible()
    assert "widget" not in reopened_output.inner_text()


def test_remove_button_ignores_double_click_and_requires_confirmation_for_queued_events(
    lab, lab_provider, button_clock
):
    define_triggers_code = "\n".join(f"%trigger every {name} 1h Go" for name in "abc")
    enqueue_event_code = (
        "from agsdk_notebook import session\n"
        "trigger = session().triggers['a']\n"
        "trigger.pause()\n"
        "trigger.inbox.enqueue({})"
    )
    lab.create_notebook(
        button_clock.setup_code + define_triggers_code,
        enqueue_event_code,
        "%trigger panel",
        "print(session().triggers)",
    )
    lab.run_all(wait=True)
    cards = lab.get_output_area(3).locator(".ag-card")
    card_with_event = cards.first
    card_without_event = cards.nth(1)

    # A double click removes only trigger b.
    button_clock.advance_one_second()
    card_without_event.get_by_role("button", name="Remove").dblclick()
    expect(card_without_event).to_contain_text("removed")

    # Trigger a has a queued event, so a double click only opens the confirmation, and Enter cancels it.
    card_with_event.get_by_role("button", name="Remove").dblclick()
    expect(card_with_event).to_contain_text("drop 1 queued event")
    expect(lab.get_button("Keep it")).to_be_focused()
    lab.wait_for_kernel_round_trip()  # The second click must be handled before the clock advances.
    button_clock.advance_one_second()
    lab.page.keyboard.press("Enter")
    expect(lab.get_button("Keep it")).to_have_count(0)
    lab.execute_cell_command(4, "run-cell")
    expect(lab.get_output_area(4)).to_have_text("<Triggers: a, c>")

    # Confirming removes trigger a. The cards of removed triggers stay in the panel.
    button_clock.advance_one_second()
    click_button(card_with_event, "Remove")
    expect(card_with_event).to_contain_text("drop 1 queued event")
    button_clock.advance_one_second()
    click_button(card_with_event, "Remove, and drop 1 queued event")
    expect(card_with_event).to_contain_text("removed")
    expect(cards).to_have_count(3)


def test_history_tab_usage_tab_and_card_buttons_work_while_cell_is_running(lab, lab_provider):
    lab_provider.enqueue(
        MockReply("The **north** region fell.", thoughts="Let me see.", tool_calls=[("run_python", {"code": "6 * 7"})]),
        "<i>Done</i>",
        MockReply("Uncounted.", usage=None),
        MockError(400, "a cause " * 30 + "at the end"),
    )
    release_path = lab.directory / "release"
    lab.create_notebook(
        "%agent allow run_python",
        "%%agent\nWhich *one* fell?",
        "%%agent\nOther",
        "try: get_ipython().run_cell_magic('agent', '', 'Failing')\nexcept Exception: pass",
        "%trigger every t 1h Go --while-busy",
        "%agent panel",
        build_blocking_code(release_path),
        height=1800,
    )
    lab.run_all()
    expect(lab.get_output_area(7)).to_contain_text("blocking")
    panel = lab.get_output_area(6)

    # The history has one row per turn. The failed turn expands to its full error message.
    rows = panel.locator(".ag-turn-row")
    expect(rows).to_have_count(3)
    rows.last.locator("summary").first.press("Enter")
    expect(rows.last.get_by_text("at the end").last).to_be_visible()

    # The search filters the rows. An expanded row shows the prompt, thoughts, tool call and answer.
    panel.get_by_placeholder("Search").press_sequentially("the north region")
    expect(rows).to_have_count(1)
    rows.locator("summary").first.click()
    expect(rows.locator("blockquote em")).to_have_text("one")
    expect(rows.locator("strong")).to_have_text("north")
    for expected_text in ("Let me see.", "run_python", "42", "<i>Done</i>"):
        expect(rows.locator("> div")).to_contain_text(expected_text)

    # The usage tab shows the cost, and reports the turn without token counts.
    panel.get_by_text("Usage").click()
    expect(panel.locator(".ag-totals")).to_contain_text("$0.0009")
    expect(panel.locator(".ag-live")).to_contain_text("incomplete token counts for 1 turn")

    # The buttons of the --while-busy trigger take effect before the cell ends.
    card = lab.get_output_area(5).locator(".ag-card")
    for button_name, expected_text in {"Run now": "re: Go", "Pause": "paused", "Remove": "removed"}.items():
        click_button(card, button_name)
        expect(card).to_contain_text(expected_text)
    release_path.touch()
