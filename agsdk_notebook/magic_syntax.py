"""The one parser that recognises this package's magics in a cell's source."""

import contextlib
import re
import tokenize
from typing import NamedTuple

_MAGIC_LINE = re.compile(
    r"(?P<indent>[ \t]*+)(?:(?P<target>[\w, ]++)\s*=\s*)?(?P<prefix>%%?)"
    r"(?P<name>agent|trigger|(?:re|un)?load_ext(?=[ \t]+agsdk_notebook\b))\b(?P<arguments>.*)"
)
#: Blank lines, and cell magics such as `%%time` that wrap one of this package's.
_WRAPPER_LINES = re.compile(r"(?:\s*+%%(?!(?:agent|trigger)\b)\w.*\n)*+\s*+")


class Magic(NamedTuple):
    """One use of `%%agent`, `%agent`, `%%trigger` or `%trigger`, or a line that loads the extension."""

    #: With its percent signs, such as "%%agent" or "%load_ext".
    name: str
    #: The rest of the line, with its leading white space.
    arguments: str
    indent: str = ""
    #: The variables in `target = %agent history`.
    target: str = ""
    #: The lines below a cell magic.
    body: str = ""

    @property
    def is_cell_magic(self) -> bool:
        return self.name.startswith("%%")

    @property
    def command(self) -> str:
        """The name and, for a line magic, its first argument, such as "%agent fix"."""
        first_argument = [] if self.is_cell_magic else self.arguments.split()[:1]
        return " ".join([self.name, *first_argument])


def parse_line(line: str) -> Magic | None:
    """Return the magic on `line`, or None if it has none of ours."""
    match = _MAGIC_LINE.fullmatch(line)
    if match is None:
        return None
    return Magic(match["prefix"] + match["name"], match["arguments"], match["indent"], (match["target"] or "").strip())


def find_line_magics(lines: list[str]) -> dict[int, Magic]:
    """Return the line magics among a code cell's `lines`, by index. A line of a multiline string is not a magic."""
    magics = {
        index: magic
        for index, line in enumerate(lines)
        if (magic := parse_line(line.rstrip())) and not magic.is_cell_magic
    }
    if magics:
        python_lines = ("\n" if index in magics else f"{line.rstrip()}\n" for index, line in enumerate(lines))
        with contextlib.suppress(tokenize.TokenError, SyntaxError):
            for token in tokenize.generate_tokens(python_lines.__next__):
                for index in range(token.start[0], token.end[0] - 1):
                    magics.pop(index, None)
    return magics


def parse_cell(source: str, *, allow_wrappers: bool = True) -> Magic | None:
    """Return the cell magic that `source` starts with, or None if it has none of ours.

    With `allow_wrappers`, other cell magics such as `%%time` may come before it.
    """
    wrappers = _WRAPPER_LINES.match(source) if allow_wrappers else None
    first_line, _, body = (source[wrappers.end() :] if wrappers else source.lstrip()).partition("\n")
    magic = parse_line(first_line)
    return magic._replace(body=body) if magic and magic.is_cell_magic and not magic.target else None


def parse_agent_cell(source: str, *, allow_wrappers: bool = True) -> Magic | None:
    """Return the `%%agent` magic that `source` starts with, or None."""
    magic = parse_cell(source, allow_wrappers=allow_wrappers)
    return magic if magic and magic.name == "%%agent" else None
