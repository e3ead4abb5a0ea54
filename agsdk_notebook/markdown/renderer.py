"""Renders markdown-it tokens as HTML with no raw markup, no script links and no automatically loaded images."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict
from pygments import lexers
from pygments import token as token_types
from pygments.util import ClassNotFound

from agsdk_notebook.markdown import math
from agsdk_notebook.markdown.escaping import escape, escape_code
from agsdk_notebook.text import TRUNCATION_MARKER_SUFFIX, format_code_block

Tokens = Sequence[Token]

_SAFE_LINK = re.compile(r"(?i)https?://|mailto:")
# Pygments 3 renamed this function, and its old name raises a DeprecationWarning.
_get_lexer_by_alias = getattr(lexers, "get_lexer_by_alias", lexers.get_lexer_by_name)
_MAX_HIGHLIGHTED_CHARACTERS = 20_000
_CSS_CLASSES = [
    (token_types.Generic.Inserted, "added"),
    (token_types.Generic.Deleted, "removed"),
    (token_types.Comment, "c"),
    (token_types.String, "s"),
    (token_types.Number, "n"),
    (token_types.Keyword, "k"),
    (token_types.Operator, "o"),
    (token_types.Name.Builtin, "b"),
    (token_types.Name.Function, "d"),
    (token_types.Name.Class, "d"),
]
#: Copy needs no kernel or frontend script. It uses a selection, as plain HTTP has no `navigator.clipboard`.
COPY_BUTTON_HTML = (
    '<button onclick="getSelection().selectAllChildren(parentNode.nextElementSibling);'
    "if(document.execCommand('copy')){getSelection().empty();textContent='Copied';"
    "setTimeout(function(button){button.textContent='Copy'},2000,this)}\">Copy</button>"
)
#: Jupyter strips this style and the onclick handler from an untrusted notebook, so the buttons stay hidden there.
CODE_BUTTONS_STYLE = (
    "<style>.ag-code{position:relative}.ag-actions{display:flex!important;gap:4px;position:absolute;right:8px;"
    "top:-11px;user-select:none}.ag-actions button{padding:0 8px;border:1px solid #8886;border-radius:4px;"
    "background:var(--jp-layout-color0,#fff);color:var(--jp-ui-font-color1,#333);font-size:12px;line-height:19px;"
    "cursor:pointer}.ag-actions button:hover{border-color:var(--jp-brand-color1,#1976d2)}"
    ".ag-insert{display:none}.ag-has-page .ag-insert{display:inline}</style>"
)
#: An inline style, which an untrusted notebook keeps.
_CODE_BOX_STYLE = "padding:12px 12px 10px;border:1px solid rgba(128,128,128,0.4);border-radius:6px"
#: By language, the text that precedes the code in an inserted cell. Code in other languages cannot be inserted.
_CELL_PREFIXES = dict.fromkeys(("", "python", "py", "python3", "ipython", "ipython3"), "") | dict.fromkeys(
    ("bash", "sh", "shell"), "%%bash\n"
)


def highlight_code(code: str, language: str, open_delimiter: str = "") -> str:
    """Return `code` as escaped, highlighted HTML.

    `open_delimiter` opens the string or comment inside which `code` starts. It is lexed, but not included.
    """
    lexer = _get_lexer(language) if code and len(code) < _MAX_HIGHLIGHTED_CHARACTERS else None
    if lexer is None:
        return escape_code(code)
    spans = []
    skip_count = len(open_delimiter)
    for token_type, token_text in lexer.get_tokens(open_delimiter + code):
        html = escape_code(token_text[skip_count:])
        skip_count = max(skip_count - len(token_text), 0)
        css_class = _get_css_class(token_type)
        spans.append(f"<i class={css_class}>{html}</i>" if css_class and html else html)
    return "".join(spans)


@functools.lru_cache(maxsize=64)
def _get_lexer(language: str) -> Any:
    """Return the Pygments lexer for `language`, or None if there is none."""
    try:
        return _get_lexer_by_alias(language, stripnl=False) if language else None
    except ClassNotFound:
        return None


@functools.cache
def _get_css_class(token_type: Any) -> str | None:
    return next((css_class for parent_type, css_class in _CSS_CLASSES if token_type in parent_type), None)


class SafeHtmlRenderer(RendererHTML):
    """The renderer behind `markdown.render`, which passes its options in `env`.

    markdown-it calls each method for the token type of the same name.
    """

    def text(self, tokens: Tokens, index: int, options: OptionsDict, env: EnvType) -> str:
        return escape(tokens[index].content)

    def code_inline(self, tokens: Tokens, index: int, options: OptionsDict, env: EnvType) -> str:
        return f"<code>{escape_code(tokens[index].content)}</code>"

    def math(self, tokens: Tokens, index: int, options: OptionsDict, env: EnvType) -> str:
        html = math.render_math(tokens[index].content, tokens[index].markup)
        return f'<p style="text-align:center">{html}</p>\n' if tokens[index].tag else html

    def link_open(self, tokens: Tokens, index: int, options: OptionsDict, env: EnvType) -> str:
        opening_tag, env["link_suffix"] = _render_link(tokens[index])
        return opening_tag

    def link_close(self, tokens: Tokens, index: int, options: OptionsDict, env: EnvType) -> str:
        return f"</a>{env.pop('link_suffix', '')}"

    def image(self, tokens: Tokens, index: int, options: OptionsDict, env: EnvType) -> str:
        opening_tag, suffix = _render_link(tokens[index])
        label = escape(f"[image: {tokens[index].content}]")
        return f"{opening_tag}{label}</a>{suffix}"

    def fence(self, tokens: Tokens, index: int, options: OptionsDict, env: EnvType) -> str:
        token = tokens[index]
        info = token.info.strip()
        language = re.sub(r"[^\w+#-].*", "", info.lower())
        caption = f"<p>{escape(info)}</p>\n" if info.lower() != language else ""
        if not env.get("is_static"):
            block = f"<pre><code>{highlight_code(token.content, language, token.meta.get('opened', ''))}</code></pre>"
        else:
            # JupyterLab would render these two languages, and a Mermaid diagram can load images.
            fence_language = "" if language in ("mermaid", "math") else language
            block = f"\n\n{format_code_block(token.content, fence_language)}\n\n"
            if not (token.level or env.get("with_buttons")):
                return f"{caption}\n{block.strip()}\n"
        margin = "1em 0 0.5em" if token.level else "1em 0"
        # Truncated code must not be copied or inserted. Only the text shows that: a model may quote truncated input.
        is_truncated = TRUNCATION_MARKER_SUFFIX in token.content
        buttons = _render_code_buttons(language) if env.get("with_buttons") and not is_truncated else ""
        return f'{caption}<div class="ag-code" style="margin:{margin};{_CODE_BOX_STYLE}">{buttons}{block}</div>\n'

    def table_open(self, tokens: Tokens, index: int, options: OptionsDict, env: EnvType) -> str:
        return f'<div style="overflow-x:auto;margin-bottom:1em">{self.renderToken(tokens, index, options, env)}'

    def table_close(self, tokens: Tokens, index: int, options: OptionsDict, env: EnvType) -> str:
        return "</table></div>\n"

    def code_block(self, tokens: Tokens, index: int, options: OptionsDict, env: EnvType) -> str:
        return self.fence(tokens, index, options, env)


def _render_code_buttons(language: str) -> str:
    buttons = COPY_BUTTON_HTML
    if language in _CELL_PREFIXES:
        buttons += f'<button class="ag-insert" value="{escape_code(_CELL_PREFIXES[language])}">Insert below</button>'
    return f'<span class="ag-actions" style="display:none">{buttons}</span>'


def parse_link(token: Token) -> tuple[str, str]:
    """Return the URL of a link or image, or "" if it is unsafe, and the text to display after it.

    That text has the unsafe URL and the title.
    """
    url = str(token.attrGet("href") or token.attrGet("src") or "")
    title = str(token.attrGet("title") or "")
    is_safe = _SAFE_LINK.match(url)
    displayed_url = "" if is_safe or url.startswith("data:") else url
    details = " ".join(filter(None, [displayed_url, title]))
    return url if is_safe else "", f" ({details})" if details and token.markup != "autolink" else ""


def _render_link(token: Token) -> tuple[str, str]:
    """Return a link's opening tag, and the HTML to display after the link."""
    url, details = parse_link(token)
    opening_tag = f'<a href="{escape_code(url)}" target="_blank" rel="noopener noreferrer">' if url else "<a>"
    return opening_tag, escape(details)
