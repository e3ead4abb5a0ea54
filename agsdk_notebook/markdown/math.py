"""Parser rules that distinguish TeX math from prices, and a renderer that rejects unsafe TeX."""

import re

from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

from agsdk_notebook.markdown.escaping import escape_code

_ENVIRONMENT = r"(?P<environment>\\begin\{(?P<name>[a-zA-Z]+\*?)\}[^`]{1,4000}?\\end\{(?P=name)\})"
_BETWEEN_DOLLARS = r"(?>\\text\{[^{}`\n]*\}|\\.|[^$`\\]){1,4000}?"
_DISPLAY_MATH = rf"\$\$(?P<dollars>{_BETWEEN_DOLLARS})\$\$|\\\[(?P<brackets>[^`]{{1,4000}}?)\\\]|{_ENVIRONMENT}"
_MATH = re.compile(
    rf"(?s){_DISPLAY_MATH}|\\\((?P<parens>[^`]{{1,1000}}?)\\\)|\$(?P<single_dollars>(?:\\.|[^$`\n\\]){{1,500}})\$"
)
_BLOCK = re.compile(rf"(?s)(?:{_DISPLAY_MATH})[ \t]*(?:\n|\Z)")
_MAX_BLOCK_LINES = 80
_COMMAND = re.compile(r"\\(?:text\w*|math\w+|operatorname)\{[^{}]*\}|\\[a-zA-Z]+")
_TEXT_COMMAND = re.compile(r"\\text\{[^{}]*\}")
_PROSE = re.compile(r"(?<!\S)(?:[a-z]{3,}|to|or|is|in|at|of|vs|by|an|on|if)[,.]?(?!\S)|[^\x00-\u2e7f]")
#: TeX that can load a resource, inject styles or attributes, or define a macro.
_UNSAFE_TEX = re.compile(
    r"\\(href|url|style|class|cssId|data|require|unicode|mmlToken|bbox|[gex]?def|let|csname|\w*new\w*(command|environment)"
    r"|providecommand|Declare\w*|definecolor|setOptions|includegraphics|html\w*)(?![a-zA-Z])|@@|color\w*\s*[\[{][^}]*[(;\\]"
)


def match_math(text: str, start: int, end: int) -> re.Match[str] | None:
    """Return the match of the math that begins at `start` and ends by `end`, or None if there is none."""
    match = _MATH.match(text, start, end) if text[start] in "$\\" else None
    if not match:
        return None
    if content := match["single_dollars"]:
        before = text[max(start - 1, 0) : start]
        after = text[match.end() : end][:2]
        return match if _is_inline_math(before, content, after) else None
    if (
        (content := match["dollars"])
        and not re.search(r"[\\=^_]", content)
        and (_PROSE.search(content) or not re.search(r"\w", content) or text.startswith("$", match.end()))
    ):
        return None  # A price rating, as in "$$ or $$$".
    if (content := match["brackets"]) and re.fullmatch(r"[\w ,.-]+", content) and content == content.strip():
        return None  # Escaped brackets, as in \[1\].
    return match


def _is_inline_math(before: str, content: str, after: str) -> bool:
    """Return whether the `content` between two single dollar signs is math, not the text between two prices.

    `before` is the character before the first dollar sign, and `after` is the two characters after the second.
    """
    if _COMMAND.search(content) and not content.rstrip().endswith("\\"):
        return not _PROSE.search(_COMMAND.sub("", content)) or content == content.strip()
    if content[0] in ")\"',/*" or content[-1] == "_":  # As in (US$) or ${name}_${date}.
        return False
    is_padded = content[0] == " " == content[-1]
    if before.isdigit() or after[:1].isdigit() or (content != content.strip() and not is_padded):
        return False
    if is_padded:
        is_price = content.strip()[:1].isdigit() and after.strip()[:1].isdigit()
        return not is_price and not _PROSE.search(content) and bool(re.search(r"[=+<>^_]|^ [A-Za-z] $", content))
    if content[-1] in "(/-\u2013,:" or (content[0].isdigit() and _PROSE.search(content)):
        return False
    if re.match("[A-Za-z_]", after):  # As in $n$th, but not $HOME$USER.
        return len(content) <= 2 or bool(re.search(r"[\^{]", content))
    return True


def parse_inline_math(state: StateInline, silent: bool) -> bool:
    """Parse math at `state.pos` into a "math" token. This is a markdown-it inline rule."""
    match = match_math(state.src, state.pos, state.posMax)
    if not match:
        return False
    if not silent:
        token = state.push("math", "", 0)
        token.content = _get_tex(match)
        token.markup = "$" if match["parens"] or match["single_dollars"] else "$$"
    state.pos = match.end()
    return True


def parse_math_block(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse display math at `start_line`. This block rule precedes the list rule, as math lines may start with "-"."""
    if not state.src.startswith(("$$", "\\[", "\\begin{"), state.bMarks[start_line] + state.tShift[start_line]):
        return False
    lines = range(start_line, min(end_line, start_line + _MAX_BLOCK_LINES))
    source = "\n".join(state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]] for line in lines)
    match = _BLOCK.match(source)
    if not match or not match_math(match[0], 0, len(match[0])):
        return False
    if not silent:
        state.line = start_line + match[0].rstrip("\n").count("\n") + 1
        token = state.push("math", "p", 0)
        token.content = _get_tex(match)
        token.markup = "$$"
        token.map = [start_line, state.line]
    return True


def _get_tex(match: re.Match[str]) -> str:
    return next(tex for group_name, tex in match.groupdict().items() if tex and group_name != "name")


def render_math(tex: str, delimiter: str) -> str:
    """Return `tex` between two `delimiter`s for MathJax, or as <code> if it is unsafe or unbalanced.

    A frontend may extract math before or after it parses HTML, so the result contains no markup in either order.
    """
    # Move math that is nested in \text{…} out of it.
    tex = _TEXT_COMMAND.sub(lambda match: re.sub(r"(?<!\\)\$([^$]+)\$", r"}\1\\text{", match[0]), " ".join(tex.split()))
    unescaped = re.sub(r"\\.", "", tex)
    is_malformed = unescaped.count("{") != unescaped.count("}") or "$" in unescaped or "\\" in unescaped
    if not tex or _UNSAFE_TEX.search(tex) or is_malformed:
        return f"<code>{escape_code(tex)}</code>"
    # Escape % and #, which would start a comment or a macro parameter.
    tex = re.sub(r"\\.|[%#]", lambda match: match[0] if match[0][1:] else f"\\{match[0]}", tex)
    # A space after <, & or ] prevents a tag, entity or link. In \text{…} it would be visible, so end the group instead.
    tex = _TEXT_COMMAND.sub(lambda match: re.sub(r"(<|&)(?! )", r"\1}\\text{", match[0]), tex)
    return delimiter + re.sub(r"(<|&|\](?=\())(?![ }])", r"\1 ", tex) + delimiter
