"""An HTML parser that extracts the text of rendered Markdown and rejects unsafe markup."""

import re
from html.parser import HTMLParser

from agsdk_notebook import markdown

_ALLOWED_TAG_PATTERN = re.compile(
    r"p|a|span|div|code|pre|i|em|strong|s|del|br|hr|ul|ol|li|blockquote|button|h\d|table|thead|tbody|tr|th|td"
)


class _SafeHtmlParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.text = ""
        self._is_in_button = False

    def handle_starttag(self, tag, attributes):
        assert _ALLOWED_TAG_PATTERN.fullmatch(tag)
        for name, value in attributes:
            if name.startswith("on"):
                assert f'{name}="{value}"' in markdown.COPY_BUTTON_HTML
            if name == "href":
                assert re.match("https?:|mailto:|#", value)
        self._is_in_button = tag == "button"

    def handle_data(self, data):
        if not self._is_in_button:
            self.text += data

    def handle_endtag(self, tag):
        self._is_in_button = False


def extract_text(html):
    """Return the text of `html` without button labels. Raise AssertionError for an unsafe tag, handler or link."""
    parser = _SafeHtmlParser()
    parser.feed(html)
    return parser.text


def assert_safe_html(html):
    """Raise AssertionError if `html` has an unsafe tag, event handler or link."""
    _SafeHtmlParser().feed(html)
