"""Generates magics.md from the magics' argument parsers. A test checks that the file is up to date."""

from pathlib import Path

from agsdk_notebook.magics import parsers

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """# Magics

Look up a command or an option, here or in the notebook:

```python
%agent use --help
```

Every command accepts `--help`, and Tab completes commands, options and values. Put text with spaces in quotes; `$`, \
braces and backslashes on the line are passed literally. `make docs` generates this page from the argument parsers.
"""
#: An option that at least this many commands accept is documented once, in a table of shared options.
MIN_SHARED_COMMAND_COUNT = 4


def format_usage(action):
    if action.option_strings:
        flags = ", ".join(action.option_strings)
        metavar = " ".join(action.metavar) if isinstance(action.metavar, tuple) else action.metavar
        return f"{flags} {metavar}" if metavar else flags
    template = {"?": "[{}]", "*": "[{}…]", "+": "{}…"}.get(action.nargs, "{}")
    return template.format(action.metavar)


def render_table(actions):
    rows = [f"| `{format_usage(action)}` | {action.help} |" for action in actions]
    return "\n".join(["| argument | description |", "|---|---|", *rows, ""]) if rows else ""


def find_shared_options(parser):
    """Return the names of the commands that accept each shared option, keyed by the option's usage and help."""
    commands_by_option = {}
    for name, command in parser.commands.items():
        for action in command.arguments:
            if action.option_strings:
                commands_by_option.setdefault((format_usage(action), action.help), []).append(name)
    return {option: names for option, names in commands_by_option.items() if len(names) >= MIN_SHARED_COMMAND_COUNT}


def render_sections(parser):
    """Yield the Markdown blocks for one magic and its commands. A block may be empty."""
    yield f"## `{parser.prog}`\n\n{parser.description}\n"
    yield render_table(parser.arguments)
    shared_options = find_shared_options(parser)
    if shared_options:
        rows = [f"| `{usage}` | {help} | {', '.join(names)} |" for (usage, help), names in shared_options.items()]
        yield "\n".join(["| shared option | description | commands |", "|---|---|---|", *rows, ""])
    for command in parser.commands.values():
        yield f"### `{command.prog}`\n\n{command.description[0].upper()}{command.description[1:]}.\n"
        yield render_table(
            [action for action in command.arguments if (format_usage(action), action.help) not in shared_options]
        )


def render_page():
    blocks = [INTRODUCTION]
    for parser in (parsers.get_agent_cell_parser(), parsers.get_agent_line_parser(), parsers.get_trigger_parser()):
        blocks.extend(filter(None, render_sections(parser)))
    return "\n".join(blocks)


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
