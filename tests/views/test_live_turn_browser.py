"""A running turn in JupyterLab and Notebook 7: Markdown rendering, layout stability, forms and buttons."""

import threading

import nbformat
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from tests.support.lab import BROWSER_TEST_MARKS, parametrize_frontend
from tests.support.markdown_samples import HOSTILE
from tests.support.provider import MockReply, make_tool_call
from tests.support.waiting import wait_until

pytestmark = BROWSER_TEST_MARKS

#: Text that looks like Markdown or TeX, but must be rendered verbatim.
LITERAL_SAMPLES = [
    r"2*3*4, x**2, __init__, snake_case_name, C:\Users\data",
    "a<b, R&D",
    "COUNT(*) and COUNT(*)",
    "data/*.csv or **/*.txt",
    "x**y + a**b",
    "fns[0](x)",
    r"C:\me\_data\*.csv \\server\share \d+\.\d+",
    "https://a.com/_a_/b",
    "($$) or ($$)",
    "match .*foo.* or a.*b.*c",
    "^(.*)-(.*)$",
]
#: Markdown that models write, and its expected rendered text. ∑ is a placeholder for a typeset formula.
EXPECTED_TEXT_BY_MARKDOWN = {
    "Up 10~20% or 30~40%, ~~not 5%~~.": "Up 10~20% or 30~40%, not 5%.",
    "From $5 to $10, US$5/$6, or **$4**.": "From $5 to $10, US$5/$6, or $4.",
    "| loss | p |\n|---|---|\n| $\\sum |y - \\hat y|$ | last |\n| P(A|B) | a<br>b |": "loss p ∑ last P(A|B) a b",
    "Sources:\n[2]: https://example.org/a_b_c": "Sources: [2]: https://example.org/a_b_c",
    "".join(f"{'  ' * depth}- d{depth}\n" for depth in range(12)) + "\nAfter.": (
        "".join(f"d{depth}" for depth in range(12)) + "After."
    ),
    r"$$\text{p < 0.05}$$": "∑",
    r"$$120 \times \$5$$": "∑",
    r"$$f = \left\{ \begin{array}{l} 1 \\ 2 \end{array} \right.$$": "∑",
    "\\begin{align}\na &= 1 \\\\\nb &= 2\n\\end{align}": "∑",
    r"The $n$th of 5$\times$3 is $ x + y $, or \(a_1 * b_1 * c\).": "The ∑th of 5∑3 is ∑, or ∑.",
    "面积是$a^2$平方米": "面积是∑平方米",
    "> Quoted:\n> $$\n> a - b\n> $$": "Quoted: ∑",
    **{sample: sample for sample in LITERAL_SAMPLES},
    "**注意。**这是**“重点”**了": "注意。这是“重点”了",
    r"**Note:**text, **a *b* c**, ***d*** and \*not\*": "Note:text, a b c, d and *not*",
    r"$$f = 1 \text{ if $x>0$}$$": "∑",
    "1. Run:\n   ```bash\n   echo $HOME $USER\n   ```\n2. Then `$x` and `$y`.": "Run: echo $HOME $USER Then $x and $y.",
    "Growth of 5% is $r = 5\\%$ and $$50% \\cdot 2$$": "Growth of 5% is ∑ and ∑",
}
#: Returns an element's text without whitespace, with ∑ for each formula and ERROR for each invalid one.
GET_RENDERED_TEXT_SCRIPT = r"""output => {
    const copy = output.cloneNode(true);
    for (const formula of copy.querySelectorAll("mjx-container")) {
        formula.replaceWith(formula.querySelector("mjx-merror") ? "ERROR" : "∑");
    }
    for (const element of copy.querySelectorAll("style, button")) element.remove();
    return copy.textContent.replace(/\s/g, "");
}"""

#: Measures each marker, such as w12x, on every animation frame. `window.maxShifts` holds each marker's largest
#: distance in pixels from its initial position, or 9999 if the marker has disappeared.
TRACK_MARKERS_SCRIPT = r"""() => {
    const notebook = document.querySelector(".jp-Notebook");
    const range = document.createRange();
    const initialRects = {};
    window.maxShifts = {};
    (function measureMarkers() {
        const walker = document.createTreeWalker(notebook, NodeFilter.SHOW_TEXT);
        const currentRects = {};
        for (let node; (node = walker.nextNode()); ) {
            if (!node.parentElement.checkVisibility({visibilityProperty: true})) continue;
            for (const match of node.data.matchAll(/w\d+x/g)) {
                range.setStart(node, match.index);
                range.setEnd(node, match.index + 1);
                currentRects[match[0]] = range.getBoundingClientRect();
            }
        }
        for (const marker in {...initialRects, ...currentRects}) {
            const current = currentRects[marker];
            const initial = (initialRects[marker] ??= current);
            const shift = current ? Math.hypot(current.x - initial.x, current.y - initial.y) : 9999;
            maxShifts[marker] = Math.max(maxShifts[marker] ?? 0, shift);
        }
        requestAnimationFrame(measureMarkers);
    })();
}"""
SHIFT_TOLERANCE_PIXELS = 4

# In these templates, `insert_markers` replaces each § with a marker.
MIXED_BLOCKS = (
    "# § Title\n\n§ has **bold** and `code`, with $x^2$ in it. " + "More words follow. " * 30 + "§\n\n"
    "## § Section\n\n- § one\n- § two\n  - § inner\n\n1. § first\n1. § second\n\n> § quoted\n\n"
    "| § a | b |\n|---|--:|\n| § c | § 1 |\n| § d | 22 |\n\n$$\\sum_i x_i$$\n\n§ between\n\n"
    "```python\ndef f():  # §\n    return 1  # §\n```\n\n---\n\n### § Small\n\n"
)
WIDE_TABLE = "| § " * 12 + "|\n" + "|---" * 12 + "|\n" + "| § " * 12 + "|\n\n"
LONG_PARAGRAPH = "A **§ bold phrase of some length** and then plain words. " * 60 + "\n\n"
LONG_TABLE = "| name | value |\n|---|---|\n" + "".join(f"| § | {'wide ' * (row % 7)} |\n" for row in range(90)) + "\n"
LONG_LIST = "1. § is an item in a list that is long\n" * 70 + "\n"
LONG_CODE_BLOCK = '```python\n"""\n' + "§ is inside a docstring of many lines\n" * 70 + '"""\nx = 1  # §\n```\n\n'
LONG_BLOCKS = LONG_PARAGRAPH + LONG_TABLE + LONG_LIST + LONG_CODE_BLOCK


def insert_markers(template):
    """Replace each § in `template` with a unique marker: w0x, w1x and so on."""
    prefix, *segments = template.split("§")
    return prefix + "".join(f"w{index}x{segment}" for index, segment in enumerate(segments))


def get_layout_shifts(lab):
    """Return the distance in pixels of each marker that has moved by more than `SHIFT_TOLERANCE_PIXELS`."""
    lab.page.evaluate("new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
    shifts = lab.page.evaluate("maxShifts")
    assert shifts, "TRACK_MARKERS_SCRIPT found no marker"
    return {marker: round(shift) for marker, shift in shifts.items() if shift > SHIFT_TOLERANCE_PIXELS}


def click_without_waiting(lab, button_name):
    """Click at the button's position, without Playwright's wait for it to accept pointer events."""
    box = lab.get_button(button_name).bounding_box()
    lab.page.mouse.click(box["x"] + 9, box["y"] + 9)


def test_answer_is_rendered_and_sanitized_while_streaming_after_completion_and_after_reopening(lab, lab_provider):
    finish_reply = threading.Event()
    rich_markdown = "From $5 to $10, $x^2$.\n\n| a |\n|---|\n| 1 |\n\n```python\ndef f(): pass\n```\n\n"
    unsafe_html = "<script>window.injected = 1</script><img src=x onerror='window.injected = 1'>\n\n"
    image_base_url = f"{lab_provider.url}/images"
    unsafe_markdown = "\n\n".join(HOSTILE[:10]).replace("http://127.0.0.1:9", image_base_url)
    assert image_base_url in unsafe_markdown
    deltas = [rich_markdown + unsafe_html + unsafe_markdown, finish_reply, "\n\nThe end."]
    lab_provider.enqueue(MockReply(deltas, thoughts="Let me think."))
    lab.create_notebook("%%agent\nShow me")
    lab.run_all()

    def assert_rendered_and_sanitized(keyword_selector):
        output = lab.get_output_area(1).locator(".jp-RenderedMarkdown:visible").first
        expect(output).to_contain_text("From $5 to $10,")
        expect(output).to_contain_text("<script>window.injected = 1</script>")
        expect(output.locator("mjx-container")).to_have_count(1)
        expect(output.locator("td")).to_have_text("1")
        expect(output.locator(keyword_selector).first).to_have_text("def")
        expect(output.get_by_text("Let me think.")).to_be_hidden()
        assert output.locator("img, script, a[href^=javascript]").count() == 0
        assert lab.page.evaluate("window.injected") is None
        assert not any(url.startswith(image_base_url) for url in lab.request_urls)

    # While streaming, the answer is a widget.
    assert_rendered_and_sanitized("pre i.k")

    # After completion, it is a static output.
    finish_reply.set()
    expect(lab.get_output_area(1)).to_contain_text("125 tokens")
    expect(lab.get_output_area(1).locator(".ag-live")).to_have_count(0)
    assert_rendered_and_sanitized("pre span")

    # The saved file has the answer and no widget.
    saved_notebook = lab.save()
    assert "widget" not in nbformat.writes(saved_notebook)
    assert "The end." in HTMLExporter().from_notebook_node(saved_notebook)[0]
    lab.close_notebook()
    lab.open_notebook()
    assert_rendered_and_sanitized("pre span")


def test_markdown_edge_cases_render_as_expected_in_streaming_and_static_output(lab, lab_provider):
    finish_reply = threading.Event()
    last_sentence = "That was all of them."
    lab_provider.enqueue(MockReply(["\n\n".join(EXPECTED_TEXT_BY_MARKDOWN), f"\n\n{last_sentence}", finish_reply]))
    lab.create_notebook("%%agent\nWrite")
    lab.run_all()
    expected_text = "".join([*EXPECTED_TEXT_BY_MARKDOWN.values(), last_sentence]).replace(" ", "")

    def assert_rendered_text(selector):
        answer = lab.get_output_area(1).locator(selector).first
        expect(answer).to_contain_text(last_sentence)
        expect(answer.locator("mjx-container")).to_have_count(expected_text.count("∑"))
        assert answer.evaluate(GET_RENDERED_TEXT_SCRIPT) == expected_text

    assert_rendered_text(".ag-stream")
    finish_reply.set()
    assert_rendered_text(".jp-RenderedMarkdown:not(.ag-stream)")


@parametrize_frontend
def test_layout_does_not_shift_when_answer_completes(lab, lab_provider, frontend):
    finish_reply = threading.Event()
    text = insert_markers(MIXED_BLOCKS * 3 + LONG_BLOCKS + WIDE_TABLE + r"§ is the last. So $\frac{a+b}{c}$ § holds.")
    deltas = [text[start : start + 60] for start in range(0, len(text), 60)]
    lab_provider.enqueue(MockReply([*deltas, finish_reply], thoughts="I w9000x.", deltas_per_second=200))
    lab.create_notebook("%%agent\nWrite", "# w9001x", frontend=frontend, height=800)
    lab.run_all()
    output = lab.get_output_area(1)
    stream = output.locator(".ag-stream")  # If the scripts load late, `output` also has a hidden draft.
    last_paragraph = stream.get_by_text("is the last.")
    expect(last_paragraph).to_be_visible()
    expect(stream.locator("mjx-container")).to_have_count(7)

    # Expand the thoughts and scroll to the end. The Stop button stays at the top of the viewport.
    output.locator(".ag-stream summary").click()
    last_paragraph.evaluate("element => element.scrollIntoView({block: 'center'})")
    assert 0 < lab.get_button("Stop").bounding_box()["y"] < 200

    # The static output replaces the widget, and the thoughts stay expanded.
    lab.page.evaluate(TRACK_MARKERS_SCRIPT)
    finish_reply.set()
    expect(output.locator(".ag-live")).to_have_count(0)
    expect(output.get_by_text("w9000x")).to_be_visible()
    assert get_layout_shifts(lab) == {}


def test_rendered_text_and_stop_button_do_not_shift_while_streaming(lab, lab_provider):
    start_streaming = threading.Event()
    text = insert_markers(LONG_BLOCKS + MIXED_BLOCKS.replace("$", "").replace("|--:|", "|---|") + "The end.")
    sentences = [f"{sentence}. " for sentence in text.split(". ")]
    deltas = [line for sentence in sentences for line in sentence.splitlines(keepends=True)]
    lab_provider.enqueue(MockReply(["Begin.\n\n", start_streaming, *deltas, threading.Event()], deltas_per_second=100))
    lab.create_notebook("%%agent\nWrite", height=800)
    lab.run_all()
    output = lab.get_output_area(1)
    expect(output).to_contain_text("Begin.")
    initial_button_box = lab.get_button("Stop").bounding_box()

    lab.page.evaluate(TRACK_MARKERS_SCRIPT)
    start_streaming.set()
    expect(output).to_contain_text("The end.")
    assert get_layout_shifts(lab) == {}
    assert lab.get_button("Stop").bounding_box() == initial_button_box

    lab.get_button("Stop").press("Enter")
    expect(output).to_contain_text("Stopped")


@parametrize_frontend
def test_approve_deny_and_stop_buttons_work_during_run_all(lab, lab_provider, frontend):
    lab_provider.enqueue(
        make_tool_call("run_python", code="x = 1"),
        make_tool_call("run_python", code="x = 2"),
        "Done.",
        MockReply(["Partial", threading.Event()]),
    )
    lab.create_notebook(
        f"%%agent\nGo, in {frontend}", "print('x is', x)", "%%agent\nEndless", "print('never')", frontend=frontend
    )
    lab.run_all()

    # Only the approved call runs.
    lab.get_button("Approve").click()
    expect(lab.get_output_area(1).locator(".ag-question")).to_contain_text("x = 2")
    lab.get_button("Deny").click()
    expect(lab.get_output_area(2)).to_contain_text("x is 1")

    # Stop keeps the partial answer and cancels the queued cell.
    output = lab.get_output_area(3)
    expect(output).to_contain_text("Partial")
    output.get_by_role("button", name="Stop").click()
    expect(output).to_contain_text("Stopped")
    expect(output).to_contain_text("Partial")
    lab.wait_for_idle_kernel()
    expect(lab.get_output_area(4)).not_to_contain_text("never")


def test_double_click_on_approve_approves_only_first_call(lab, lab_provider):
    lab_provider.enqueue(
        make_tool_call("run_python", code="calls = [1]"), make_tool_call("run_python", code="calls.append(2)"), "Done."
    )
    lab.create_notebook("%%agent\nGo", "print(calls)")
    lab.run_all()
    lab.get_button("Approve").click(trial=True)

    # Pausing the animation keeps the second form in its debounce interval, however late the second click is.
    pause_style = lab.page.add_style_tag(content=".ag-debounced { animation-play-state: paused !important }")
    click_without_waiting(lab, "Approve")
    lab.page.wait_for_function("document.querySelector('.ag-question')?.innerText.includes('append')")
    click_without_waiting(lab, "Approve")
    pause_style.evaluate("style => style.remove()")

    lab.get_button("Deny").click()
    expect(lab.get_output_area(2)).to_have_text("[1]")


@parametrize_frontend
def test_code_block_buttons_insert_and_copy_code_by_mouse_and_keyboard(lab, lab_provider, frontend):
    finish_reply = threading.Event()
    code = "a = '<b>'\nb = 2"
    lab_provider.enqueue(MockReply([f"```python\n{code}\n```\n\nAnd then some more", finish_reply]))
    lab.create_notebook("%%agent\nWrite", "", frontend=frontend)
    lab.run_all()
    lab.wait_for_announcement()

    # While streaming, a double click inserts one cell.
    lab.get_button("Insert below").dblclick()
    finish_reply.set()
    expect(lab.get_output_area(1)).to_contain_text("120 tokens")
    expect(lab.get_output_area(1).locator(".ag-live")).to_have_count(0)

    # In the static output, activate Copy and then Insert below with the keyboard.
    lab.get_button("Copy").press("Enter")
    lab.page.keyboard.press("Tab")
    lab.page.keyboard.press("Enter")
    wait_until(lambda: len(lab.cell_sources) == 5)

    # Paste the copied code into the empty last cell.
    lab.page.locator(".cm-content").last.click()
    lab.page.keyboard.press("Control+v")
    wait_until(lambda: lab.cell_sources[-1])
    assert [source.strip() for source in lab.cell_sources[2:]] == [code] * 3


def test_run_all_executes_turns_in_order_and_replays_them_after_restart(lab, lab_provider):
    lab_provider.enqueue(MockReply(list("first"), deltas_per_second=20), "second")
    lab.create_notebook("%%agent -o one\nOne", "two = one.text.upper()", "%%agent\n{{two}}")
    lab.run_all(wait=True)
    output = lab.get_output_area(3)
    expect(output).to_contain_text("second")
    assert lab_provider.requests[1].texts == ["One", "first", "FIRST"]

    lab.execute_command("notebook:restart-run-all")
    lab.page.get_by_role("dialog").get_by_text("Restart", exact=True).click()
    expect(output).to_contain_text("replayed from")
    expect(output).to_contain_text("second")
    assert len(lab_provider.requests) == 2
