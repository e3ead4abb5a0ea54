"""Tab completion of the magics' subcommands, options, option values and `{{…}}` placeholders."""

import itertools
import re
from typing import Any

from IPython.core.completer import CompletionContext, SimpleCompletion, SimpleMatcherResult, context_matcher

from agsdk_notebook import magic_syntax, usage_options
from agsdk_notebook.magics import parsers, preload

_PARSER_FACTORIES = {
    "%%agent": parsers.get_agent_cell_parser,
    "%agent": parsers.get_agent_line_parser,
    "%%trigger": parsers.get_trigger_parser,
    "%trigger": parsers.get_trigger_parser,
}
_OPEN_PLACEHOLDER = re.compile(r"\{\{\s*(\w*)$")


@context_matcher(identifier="agsdk_notebook")  # type: ignore[untyped-decorator]
def complete_magic(context: CompletionContext) -> SimpleMatcherResult:
    """Return the completions at the cursor. If there are any, IPython's other matchers are suppressed."""
    line = context.text_until_cursor.rpartition("\n")[2]
    magic = magic_syntax.parse_line(line)
    get_parser = None
    if magic and not magic.target and magic.arguments[:1].isspace():
        get_parser = _PARSER_FACTORIES.get(magic.name)
    if (get_parser or magic_syntax.parse_cell(context.full_text)) and (placeholder := _OPEN_PLACEHOLDER.search(line)):
        prefix = placeholder[1]
        candidates = _list_values("VAR")
    elif magic and get_parser:
        *previous_words, prefix = re.split(r"\s+", magic.arguments.lstrip())
        candidates = _list_candidates(get_parser(), previous_words, prefix)
    else:
        return {"completions": []}
    completions = [SimpleCompletion(text, type="param") for text in sorted(set(candidates)) if text.startswith(prefix)]
    if not completions:
        return {"completions": []}
    return {"completions": completions, "suppress": True, "matched_fragment": prefix}


def _list_candidates(parser: parsers.MagicParser, previous_words: list[str], prefix: str) -> list[str]:
    """Return the words that may follow `previous_words`. The caller filters them by `prefix`."""
    if parser.commands and not previous_words and not prefix.startswith("-"):
        return list(parser.commands)
    if previous_words and previous_words[0] in parser.commands:
        parser = parser.commands[previous_words[0]]
        previous_words = previous_words[1:]
    options = {flag: action for action in parser.arguments for flag in action.option_strings}
    value_flags = [flag for flag, action in options.items() if action.metavar]
    if "--match" in previous_words[-2:]:
        return _list_values("FRAME")
    if previous_words and previous_words[-1] in value_flags:
        metavar = str(options[previous_words[-1]].metavar)
        return _list_truth_sources(previous_words, prefix) if metavar == "COLUMN" else _list_values(metavar)
    positionals = [action for action in parser.arguments if not action.option_strings]
    if prefix.startswith("-") or not positionals:
        return [*options, "--help"]
    positional_count = sum(
        not word.startswith("-") and previous not in value_flags
        for previous, word in itertools.pairwise(["", *previous_words])
    )
    action = positionals[min(positional_count, len(positionals) - 1)]
    return list(action.choices or _list_values(str(action.metavar)))


def _list_truth_sources(words: list[str], prefix: str) -> list[str]:
    """Return the columns of the table in `words`, or those of the variable that `prefix` names before a dot."""
    field, equals_sign, source = prefix.rpartition("=")
    variable_name, dot, _ = source.partition(".")
    if dot:
        return [f"{field}{equals_sign}{variable_name}.{name}" for name in _list_columns(variable_name)]
    next_words = dict(itertools.pairwise(words))
    table_name = next_words.get("--each") or next_words.get("--match", "")
    return [f"{field}{equals_sign}{name}" for name in _list_columns(table_name)]


def _list_columns(variable_name: str) -> list[str]:
    table = preload.get_session().notebook.shell.user_ns.get(variable_name)
    return list(map(str, table.columns)) if hasattr(type(table), "columns") else []


def _list_values(metavar: str) -> list[str]:
    """Return the known values for an argument with this `metavar`."""
    session = preload.get_session()
    # These imports must follow get_session(), which waits for the preload thread.
    from agsdk_notebook.agent.tool_registry import BUILTIN_TOOL_NAMES
    from agsdk_notebook.providers.catalog import SERVICES, THINKING_LEVELS

    shell = session.notebook.shell
    variables: dict[str, Any] = {
        name: value for name, value in shell.user_ns.items() if name[0] != "_" and name not in shell.user_ns_hidden
    }
    function_names = [name for name, value in variables.items() if callable(value)]
    config = session.current_chat.config
    mcp_tool_names = [*config.mcp_tool_descriptions, *(f"{server}/*" for server in config.mcp_server_names)]
    if metavar == "ID":
        return [conversation.id[:8] for conversation in session.list_earlier_conversations()]
    if metavar == "TRIGGER":
        return [trigger.name for trigger in session.triggers]
    if metavar in ("VAR", "TYPE", "FRAME"):
        return list(variables)
    return {
        "MODEL": [f"{name}/{service.example_model}".rstrip("/") for name, service in SERVICES.items()],
        "PROVIDER": [name for name, service in SERVICES.items() if service.key_variables],
        "LEVEL": list(THINKING_LEVELS),
        "API": ["responses", "chat", "messages"],
        "FIELDS": list(usage_options.FIELDS),
        "CHAT": list(session.chats),
        "TOOL": [*session.workspace.tools, *BUILTIN_TOOL_NAMES, *function_names, *mcp_tool_names],
        "FUNC": function_names,
    }.get(metavar, [])
