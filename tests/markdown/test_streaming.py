"""Streamed, complete and saved renderings of a reply have the same text."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from agsdk_notebook import markdown
from agsdk_notebook.markdown.parser import parser
from agsdk_notebook.text import format_reply_markdown
from agsdk_notebook.views.streaming import MarkdownChunker
from tests.support.html_text import extract_text

#: The header and first row that the continuation of a split table repeats.
REPEATED_TABLE_ROWS_PATTERN = re.compile(
    r"(ag-continuation'><div[^>]*><table[^>]*>\s*)<thead>.*?</thead>.*?</tr>", re.DOTALL
)
#: Inline Markdown and its expected text. Each § is replaced by a unique word.
TEXT_BY_PHRASE = {
    "§": "§",
    "$5 to $10 §": "$5 to $10 §",
    "10~20% or 30~40% §": "10~20% or 30~40% §",
    "P(A|B) §": "P(A|B) §",
    "2*3*4 §": "2*3*4 §",
    "__init__ §": "__init__ §",
    "a < b & § > c": "a < b & § > c",
    "[2] §": "[2] §",
    "$3-$4 §": "$3-$4 §",
    "~5 §": "~5 §",
    "C:\\tmp\\§": "C:\\tmp\\§",
    "x**2 + y**2 §": "x**2 + y**2 §",
    "<b>§</b>": "<b>§</b>",
    "**§**": "§",
    "*§* ~~§~~": "§ §",
    "`a|b §`": "a|b §",
    "[§](https://example.org)": "§",
    "§<br>§": "§§",
    r"$\sum |y - \hat y|$ §": r"$\sum |y - \hat y|$ §",
    "$n$th §": "$n$th §",
    r"5$\times$3 §": r"5$\times$3 §",
}
#: Markdown blocks and their expected text. Each ¶ is replaced by two phrases.
TEXT_BY_BLOCK = {
    "¶": "¶",
    "¶\n¶": "¶¶",
    "## ¶": "¶",
    "- ¶\n- ¶": "¶¶",
    "1. ¶\n1. ¶\n   - ¶": "¶¶¶",
    "> ¶\n>\n> - ¶": "¶¶",
    "| ¶ | b |\n|---|:-:|\n| ¶ | ¶ |\n| c | ¶ |": "¶b¶¶c¶",
    "[2]: https://example.org/§": "[2]: https://example.org/§",
    "".join(f"{'  ' * depth}- §\n" for depth in range(14)): "§" * 14,
    "```\n§ | `§`\n```": "§ | `§`",
    "> $$\n> § + 1\n> $$": "$$§ + 1$$",
}


def remove_whitespace(text):
    return "".join(text.split())


def stream_markdown(source, delta_length):
    """Stream `source` in deltas, and return the displayed text before and after the final frame.

    Raise AssertionError if the tail, which every frame renders again, reaches 4,100 characters.
    """
    chunker = MarkdownChunker()
    finished_html = ""
    partial_blocks = []
    for end in range(delta_length, len(source) + delta_length, delta_length):
        chunks = chunker.split_text(source[:end])
        if chunks.finished_html:
            finished_html += chunks.finished_html
            partial_blocks = []
        partial_blocks += chunks.partial_blocks
        assert len(extract_text(chunks.tail_html)) < 4100
    live_html = REPEATED_TABLE_ROWS_PATTERN.sub(r"\1", "".join([finished_html, *partial_blocks, chunks.tail_html]))
    final_html = finished_html + chunker.split_text(source, is_final=True).finished_html
    return extract_text(live_html), extract_text(final_html)


def generate_reply(blocks, rng):
    """Fill `blocks` with random phrases, and return the Markdown source and its expected text."""
    source = "\n\n".join(blocks) + "\n\nEnd."
    expected_text = "".join(map(TEXT_BY_BLOCK.get, blocks)) + "End."
    while "¶" in source:
        phrases = rng.choices(list(TEXT_BY_PHRASE), k=2)
        source = source.replace("¶", " and ".join(phrases), 1)
        expected_text = expected_text.replace("¶", " and ".join(map(TEXT_BY_PHRASE.get, phrases)), 1)
    for index in range(source.count("§")):
        source = source.replace("§", f"w{index}x", 1)
        expected_text = expected_text.replace("§", f"w{index}x", 1)
    return source, expected_text


@pytest.mark.parametrize(
    "source",
    [
        "".join(f"## Part {index}\n\nSome **words** {index}.\n\n- one\n- two\n\n" for index in range(300)),
        "```python\n" + "".join(f"x{index} = {index}\n" for index in range(1500)) + "```\n\nAfter.",
        "| a | b |\n|---|---|\n" + "".join(f"| {index} | x |\n" for index in range(1500)),
        "".join(f"{number}. item\n" for number in range(1, 1500)),
        "word " * 3000,
        "字" * 9000,
        "```\n" + "long " * 3000 + "\n```",
    ],
    ids=["blocks", "code", "table", "list", "paragraph", "no spaces", "one line of code"],
)
@pytest.mark.slow
def test_long_reply_streams_with_bounded_tail_and_complete_text(source):
    expected_text = remove_whitespace(extract_text(markdown.to_html(source)))

    live_text, final_text = stream_markdown(source, 37)

    assert remove_whitespace(live_text) == expected_text
    assert remove_whitespace(final_text) == expected_text


@settings(max_examples=200)
@given(st.lists(st.sampled_from(list(TEXT_BY_BLOCK)), min_size=1, max_size=12), st.randoms(), st.integers(1, 90))
@pytest.mark.slow
def test_streamed_complete_and_saved_renderings_keep_all_text(blocks, rng, delta_length):
    source, expected_text = generate_reply(blocks, rng)
    expected_characters = remove_whitespace(expected_text)

    live_text, final_text = stream_markdown(source, delta_length)
    saved_markdown = markdown.to_static_markdown(source)
    saved_text = extract_text(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(saved_markdown))

    assert remove_whitespace(live_text) == expected_characters
    assert remove_whitespace(final_text) == expected_characters
    assert remove_whitespace(extract_text(markdown.to_html(source))) == expected_characters
    if "$" not in saved_markdown:  # Jupyter extracts math before parsing Markdown, and MarkdownIt does not.
        assert remove_whitespace(saved_text) == expected_characters
    assert re.findall(r"w\d+x", saved_text) == re.findall(r"w\d+x", expected_text)


@pytest.mark.parametrize(
    "source", ["[" * 100_000, "zero * " * 700_000, "z\n\n" * 300_000], ids=["brackets", "one line", "many lines"]
)
@pytest.mark.slow
def test_huge_reply_is_displayed_completely_and_parsed_only_up_to_limit(source, monkeypatch):
    parsed_lengths = []
    parse = parser.parse

    def record_length_and_parse(text):
        parsed_lengths.append(len(text))
        return parse(text)

    monkeypatch.setattr(parser, "parse", record_length_and_parse)
    character = source[0]
    expected_count = source.count(character)

    for html in (markdown.to_html(source), markdown.to_static_markdown(source)):
        assert html.replace("&#91;", "[").count(character) >= expected_count
    chunks = MarkdownChunker().split_text(source, is_final=True)
    streamed_text = extract_text("".join([chunks.finished_html, *chunks.partial_blocks, chunks.tail_html]))
    assert streamed_text.count(character) == expected_count
    assert max(parsed_lengths) <= markdown.MAX_PARSED_CHARACTERS


@pytest.mark.parametrize(
    "value",
    [['He said "hi"', "_id and type_"], {"rows": [{"n": 1}, {"n": 2}]}, [{"n": 1}]],
    ids=["list of strings", "object", "list of objects"],
)
def test_json_reply_is_code_block_throughout_streaming(value):
    reply = json.dumps(value)
    chunker = MarkdownChunker()
    for end in range(3, len(reply)):
        assert "<pre>" in chunker.split_text(format_reply_markdown(reply[:end], is_streaming=True)).tail_html
    final_html = chunker.split_text(format_reply_markdown(reply), is_final=True).finished_html
    assert extract_text(final_html).strip() == reply
