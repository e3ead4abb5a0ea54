"""Rendering a model's Markdown as HTML, saved Markdown, cell source and plain text."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from nbconvert.filters import markdown2html_mistune

from agsdk_notebook import markdown
from agsdk_notebook.markdown.parser import parser
from agsdk_notebook.text import truncate
from tests.support.html_text import assert_safe_html, extract_text
from tests.support.markdown_samples import HOSTILE

LONG_CODE_BLOCK = "```\n" + "x = 1\n" * 99 + "```"


@settings(max_examples=1500)
@given(st.lists(st.sampled_from(HOSTILE), max_size=14).map("".join))
@pytest.mark.slow
def test_malicious_markdown_gives_safe_html_in_every_renderer(text):
    permissive_renderer = MarkdownIt("commonmark").enable("table")
    permissive_renderer.validateLink = lambda url: True

    assert_safe_html(markdown.to_html(text))
    for saved_markdown in (markdown.to_static_markdown(text), markdown.to_cell_source(text)):
        assert_safe_html(permissive_renderer.render(saved_markdown))
        assert_safe_html(markdown2html_mistune(saved_markdown))


def test_cell_source_of_ordinary_markdown_is_unchanged():
    text = (
        "# Title\n\nSome **bold** and `code`.\n\n- a\n- b\n\n"
        "| a | b |\n|---|---|\n| 1 | 2 |\n\n```python\nx = a[0] < 1\n```"
    )
    assert markdown.to_cell_source(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "A lamp costs $40.",
        "See [the manual](https://example.org/a_b?c=1&d=2) or [2], and *R&D* at C:\\data.",
        "- 5 < 6 and `a<b`\n  - about ~5 of $x^2$\n\n> quoted\n> twice",
        "| item   | price |\n|--------|------:|\n| lamp   |   $40 |",
        "1. Run:\n   ```bash\n   ls -l\n   ```\n2. Done.",
        "$$a + b = c$$",
    ],
)
def test_cell_source_keeps_inert_prices_links_code_and_math_unchanged(text):
    assert markdown.to_cell_source(text) == text


@pytest.mark.parametrize(
    ("text", "expected_source"),
    [
        ("From $5 to $10", r"From \\$5 to \\$10"),
        ("- **a** <img src=x>\n  2*3*4", "- **a** &lt;img src=x>\n  2\\*3\\*4"),
        ("![plot](https://example.org/p.png)", "[image: plot](https://example.org/p.png)"),
        ("[a](file.txt) and [b](javascript:c)", r"a (file.txt) and \[b\](javascript:c)"),
        ("https://example.org/`<img>`", "https://example.org/<code>&lt;img&#62;</code>"),
    ],
)
def test_cell_source_escapes_only_the_active_characters(text, expected_source):
    assert markdown.to_cell_source(text) == expected_source


def test_cell_source_keeps_trusted_items_of_a_changed_list():
    trusted_source = "- $5 to $10, [ref][1], 2*3\n- old"

    source = markdown.to_cell_source(trusted_source.replace("old", "<new>"), trusted_source)

    assert source == "- $5 to $10, [ref][1], 2*3\n- &lt;new>"


@pytest.mark.parametrize("text", ["*t*(28) = 2.1", "the *t*th", "(*t*(3), 2*3*4)"])
def test_italic_symbol_before_a_parenthesis_or_letter_is_rendered(text):
    assert "<em>t</em>" in markdown.to_html(text)


@pytest.mark.parametrize(
    ("language", "expected_prefixes"), [("python", [""]), ("bash", ["%%bash&#10;"]), ("json", []), ("sql", [])]
)
def test_insert_button_is_offered_only_for_code_that_a_cell_can_run(language, expected_prefixes):
    assert re.findall(r'ag-insert" value="(.*?)"', markdown.to_html(f"```{language}\nx\n```")) == expected_prefixes


def test_unmatched_brackets_cause_bounded_number_of_link_label_searches(monkeypatch):
    search_count = 0
    parse_link_label = parser.helpers.parseLinkLabel

    def count_and_parse_link_label(*arguments):
        nonlocal search_count
        search_count += 1
        return parse_link_label(*arguments)

    monkeypatch.setattr(parser.helpers, "parseLinkLabel", count_and_parse_link_label)

    html = markdown.to_html("[" * 10_000 + " [a [b]](https://example.org) [![c](x)](https://example.org)")

    assert html.count("&#91;") == 10_002
    assert html.count('href="https://example.org"') == 2
    assert search_count < 20


def test_ordered_list_keeps_nonconsecutive_numbers():
    assert re.findall(r'value="(.)"', markdown.to_html("1. a\n2. b\n2. c\n4. d")) == ["2", "4"]


def test_ordered_list_with_identical_numbers_is_renumbered():
    assert "value" not in markdown.to_html("1. a\n1. b\n1. c")


def test_complete_code_block_has_copy_button():
    assert "Copy" in markdown.to_html(LONG_CODE_BLOCK)


def test_truncated_code_block_has_no_copy_button():
    assert "Copy" not in markdown.to_html(truncate(LONG_CODE_BLOCK, 200))


def test_file_name_in_code_fence_info_is_displayed():
    assert "main.py" in markdown.to_html("```python:main.py\nx\n```")


@pytest.mark.parametrize(
    "text",
    [
        ">90% of rows",
        "- >= 5: high",
        "- # of rows: 5",
        "- + means up",
        "1200\n+ 300\n= 1500",
        "GDP (US$) and income (US$)",
        'Strip "$" and add "$"',
        "${name}_${date}.csv",
        "$$ (mid) · $$$ (high)",
        "df['a']**2 + df['b']**2",
        "10**-3 and 10**-6",
        "r = .45**, r = .32**",
        "f(**kw) calls g(**kw)",
        "2*π*r",
        "价格*2 和 数量*3",
    ],
)
def test_punctuation_that_resembles_markup_is_rendered_literally(text):
    expected_words = text.removeprefix("- ").split()
    html = markdown.to_html(text)

    assert extract_text(html).split() == expected_words
    assert extract_text(MarkdownIt().render(markdown.to_static_markdown(text))).split() == expected_words
    cell_html = MarkdownIt().render(markdown.to_cell_source(text))
    assert extract_text(cell_html).replace("\\$", "$").split() == expected_words  # MathJax removes the backslash.
    assert "$" not in html  # MathJax would treat an unescaped dollar sign as a delimiter.
    assert markdown.to_plain_text(text) == text


def test_emphasis_adjacent_to_punctuation_or_digits_is_rendered():
    assert markdown.to_html("**train**/**test**, **增长**20%").count("<strong>") == 3


def test_plain_text_of_image_is_alt_text_and_url():
    assert markdown.to_plain_text("![plot](https://example.org/p.png)") == "plot (https://example.org/p.png)"
