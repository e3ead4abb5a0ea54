"""Detection and rendering of TeX math in a model's Markdown."""

import pytest

from agsdk_notebook import markdown
from tests.support.html_text import extract_text


@pytest.mark.parametrize("text", ["From $5 to $10.", "$5-$10", "US$5/$6", "5$ or 6$", "It is $3, or **$4**"])
def test_dollar_signs_of_prices_are_escaped(text):
    html = markdown.to_html(text)
    assert "$" not in markdown.to_static_markdown(text)
    assert "$" not in html
    assert extract_text(html).count("$") == 2


def test_inline_math_is_saved_with_dollar_delimiters():
    assert markdown.to_static_markdown(r"So $a_1 < b_1$ and \(x*y*z\).") == "<p>So $a_1 < b_1$ and $x*y*z$.</p>"


def test_multiline_display_math_becomes_one_centred_paragraph():
    assert markdown.to_html("Then:\n\\[\na\n- b\n\\]") == '<p>Then:</p>\n<p style="text-align:center">$$a - b$$</p>\n'


def test_math_with_href_command_is_not_passed_to_mathjax():
    assert "$" not in markdown.to_html(r"$\href{javascript:x}{y}$")


def test_text_command_is_split_after_escaped_ampersand():
    assert r"\text{R\&}\text{D}" in markdown.to_html(r"$\text{R\&D}$")
