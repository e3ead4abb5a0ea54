"""The states of a trigger's card in JupyterLab and Notebook 7, with and without a kernel."""

import json
import re

from playwright.sync_api import expect

from tests.support.lab import BROWSER_TEST_MARKS, parametrize_frontend
from tests.support.provider import MockError

pytestmark = BROWSER_TEST_MARKS

STOPPED_MESSAGE = "Stopped. Run this cell to start it."
ENQUEUE_CODE = "import agsdk_notebook\nagsdk_notebook.session().triggers['monitor'].inbox.enqueue({})"


@parametrize_frontend
def test_card_is_working_then_blocked_by_refused_key_then_stopped_by_restart(lab, lab_provider, frontend):
    lab_provider.enqueue(json.dumps({"alert": False, "reason": "Normal."}))
    lab_provider.default_reply = MockError(401)
    lab.create_notebook('%trigger every monitor 1h Go --alert-if "it is low"', ENQUEUE_CODE, frontend=frontend)
    lab.run_all(wait=True)
    lab.wait_for_announcement()
    output = lab.get_output_area(1)
    card = output.locator(".ag-card")
    expect(card).to_contain_text("No alert.")
    expect(card.get_by_text("working", exact=True)).to_have_css("background-color", "rgb(46, 125, 50)")
    expect(output.get_by_text(STOPPED_MESSAGE)).to_be_hidden()

    lab.execute_cell_command(2, "run-cell")
    expect(card.get_by_text("blocked", exact=True)).to_have_css("background-color", "rgb(194, 65, 12)")
    expect(card).to_contain_text(re.compile(r"Blocked: .*Last result, from 20[-\d]+ [:\d]+ \S+\s*No alert", re.DOTALL))

    lab.restart_kernel()
    expect(output.get_by_text(STOPPED_MESSAGE)).to_be_visible()
    expect(lab.get_button("Pause")).to_have_count(0)
    assert not re.search("answering|retrying|next ", output.inner_text())


def test_second_tab_saves_state_that_it_shows_and_reopened_card_is_stopped(lab, lab_provider):
    lab.create_notebook("%trigger every first 1h Go", "%trigger every second 1h Go")
    lab.run_all(wait=True)
    lab.save()
    lab.open_notebook("notebook")
    lab.wait_for_announcement()

    for index, button_name, state in [(1, "Pause", "paused"), (2, "Remove", "removed")]:
        output = lab.get_output_area(index)
        output.get_by_role("button", name=button_name).click()
        expect(output.locator(".ag-card")).to_contain_text(f"{state} · 0 runs")
        expect(output.locator(".jp-RenderedMarkdown")).to_contain_text(f"{state} · 0 runs")
    lab.save()
    lab.close_notebook()
    lab.open_notebook("notebook")

    expect(lab.get_output_area(1).get_by_text("was paused · 0 runs")).to_be_visible()
    expect(lab.get_output_area(1).get_by_text(STOPPED_MESSAGE)).to_be_visible()
    expect(lab.get_output_area(2).get_by_text("removed · 0 runs")).to_be_visible()


def test_card_is_stopped_after_kernel_shutdown(lab, lab_provider):
    lab.create_notebook("%trigger every report 1h Go")
    lab.run_all(wait=True)
    lab.wait_for_announcement()
    expect(lab.get_button("Pause")).to_be_visible()

    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")

    expect(lab.get_output_area(1).get_by_text(STOPPED_MESSAGE)).to_be_visible()
    expect(lab.get_button("Pause")).to_have_count(0)


def test_status_line_is_fully_visible_in_narrow_window(lab):
    lab.create_notebook('%trigger cron report "0 9 29 2 *" Go', width=520)
    lab.run_all(wait=True)

    status_line = lab.get_output_area(1).locator(".ag-heading div", has_text="as of").last
    expect(status_line).to_contain_text("working · 0 runs · next ")
    assert status_line.evaluate("line => line.scrollWidth - line.clientWidth") == 0
    assert status_line.evaluate("line => line.scrollHeight - line.clientHeight") == 0
