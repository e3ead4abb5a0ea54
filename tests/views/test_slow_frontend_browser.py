"""A running turn in a frontend with a throttled CPU and delayed scripts, in JupyterLab and Notebook 7."""

import threading

import nbformat
from playwright.sync_api import expect

from tests.support.lab import BROWSER_TEST_MARKS, parametrize_frontend
from tests.support.provider import MockReply
from tests.support.waiting import wait_until

pytestmark = BROWSER_TEST_MARKS

CPU_SLOWDOWN = 2
SCRIPT_DELAY_MILLISECONDS = 1500
#: Expires the widget manager's four-second timeout for restoring widgets at once, as a loaded machine does eventually.
EXPIRE_RESTORE_TIMEOUT_SCRIPT = """{
    const setRealTimeout = setTimeout;
    window.setTimeout = (callback, delay, ...rest) => setRealTimeout(callback, delay === 4000 ? 0 : delay, ...rest);
}"""
#: anywidget imports each script from a blob, and gives it two seconds.
DELAY_MODULES_SCRIPT = """() => {
    const createObjectURL = URL.createObjectURL;
    const delay = "await new Promise(resolve => setTimeout(resolve, 2100));";
    URL.createObjectURL = blob => createObjectURL(new Blob([delay, blob], {type: blob.type}));
}"""
#: Adds the position of the visible text "Last line." to `window.positions` on each frame, or null if there is none.
TRACK_LAST_LINE_SCRIPT = """() => {
    window.positions = new Set();
    (function measure() {
        const line = [...document.querySelectorAll(".jp-OutputArea p")].find(
            (node) => node.textContent === "Last line." && node.checkVisibility({visibilityProperty: true}));
        positions.add(line ? Math.round(line.getBoundingClientRect().y) : null);
        requestAnimationFrame(measure);
    })();
}"""


@parametrize_frontend
def test_answer_is_restored_after_reloads_and_does_not_move_when_it_ends_before_scripts_load(
    lab, lab_provider, frontend
):
    resume_reply = threading.Event()
    finish_reply = threading.Event()
    paragraphs = [f"Paragraph {index}. {'More words. ' * 12}\n\n" for index in range(60)]
    deltas = ["Begun.\n\n", resume_reply, *paragraphs, "```rust\nlet x = 1;\n```\n\nLast line.", finish_reply]
    lab_provider.enqueue(MockReply(deltas, deltas_per_second=15))
    lab.create_notebook("%%agent\nWrite", "print('next')", frontend=frontend, new_tab=True, height=700)
    lab.run_all()
    output = lab.get_output_area(1)
    stream = output.locator(".ag-stream")
    expect(stream).to_contain_text("Begun.")
    lab.wait_for_announcement()
    lab.save()

    # The text and Stop return after a reload in mid-stream, and after one in which the widget manager gives up.
    resume_reply.set()
    lab.reload()
    devtools = lab.browser.new_cdp_session(lab.page)
    devtools.send("Emulation.setCPUThrottlingRate", {"rate": CPU_SLOWDOWN})
    expect(stream).to_contain_text("Last line.")
    expect(stream.locator("p")).to_have_count(len(paragraphs) + 2)
    devtools.send("Emulation.setCPUThrottlingRate", {"rate": 1})
    lab.page.add_init_script(EXPIRE_RESTORE_TIMEOUT_SCRIPT)
    lab.reload()
    devtools.send("Emulation.setCPUThrottlingRate", {"rate": CPU_SLOWDOWN})
    expect(stream.locator("p")).to_have_count(len(paragraphs) + 2)
    expect(lab.get_button("Stop")).to_be_visible()
    expect(output.get_by_text("incomplete")).to_be_hidden()

    # Rendering the final answer loads the script that highlights Rust. The widget stays until then.
    stream.get_by_text("Last line.").evaluate("line => line.scrollIntoView({block: 'center'})")
    delayed_routes = []
    lab.page.route("**/*.js*", lambda route: delayed_routes.append(route))
    lab.page.evaluate(TRACK_LAST_LINE_SCRIPT)
    finish_reply.set()
    wait_until(lambda: lab.page.wait_for_timeout(10) or delayed_routes)
    lab.page.wait_for_timeout(SCRIPT_DELAY_MILLISECONDS)
    expect(stream).to_be_visible()
    lab.page.route("**/*.js*", lambda route: route.continue_())
    for route in delayed_routes:
        route.continue_()
    expect(output.locator(".ag-live")).to_have_count(0)
    lab.page.evaluate("new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
    positions = lab.page.evaluate("[...positions]")
    assert None not in positions
    assert max(positions) - min(positions) <= 4

    lab.wait_for_kernel_round_trip()
    saved_json = nbformat.writes(lab.save())
    assert "No such comm" not in saved_json
    assert "widget" not in saved_json


def test_tab_whose_script_loads_after_the_timeout_of_anywidget_answers_requests(lab, lab_provider):
    lab.create_notebook("", "%%agent --cells 1\nExplain", new_tab=True)
    lab.page.evaluate(DELAY_MODULES_SCRIPT)
    lab.set_cell_source(1, "unsaved = 1")
    lab.execute_cell_command(0, "run-cell")
    lab.wait_for_announcement()
    lab.execute_cell_command(2, "run-cell")
    assert "unsaved = 1" in lab_provider.requests[-1].last_text
