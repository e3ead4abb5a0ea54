"""The argument parsers of the magics. `--help`, tab completion and docs/magics.md are all generated from them.

IPython shows the docstring of each `get_*_parser` function as the help of its magic, as in `%agent?`.
"""

import argparse
import functools
import re
from typing import Any, NoReturn

from agsdk_notebook import model_options, table_options, usage_options
from agsdk_notebook.errors import InputError, suggest_name
from agsdk_notebook.table_options import parse_budget

# A quote closes only before whitespace or the end of the line, so that a quoted word can contain JSON.
# A backslash escapes only a double quote, so that Windows paths are preserved.
_WORD_PATTERN = re.compile(r"""(--[\w-]+=)?(?:"((?:\\"|.)*?)"(?!\S)|'(.*?)'(?!\S)|(\S+))""", re.DOTALL)


class MagicParser(argparse.ArgumentParser):
    """An argument parser that raises `InputError` instead of exiting, and exposes its subcommands and arguments."""

    def __init__(self, prog: str, **options: Any) -> None:
        super().__init__(prog, allow_abbrev=False, **options)
        self.commands: dict[str, MagicParser] = {}
        self.arguments: list[argparse.Action] = []
        self._subparsers_action: Any = None

    def add(self, names: str, help: str, metavar: str | tuple[str, ...] | None = None, **options: Any) -> "MagicParser":
        """Add an argument with the space-separated `names`, and return this parser for chaining.

        An option with no `metavar` is a boolean flag. `metavar` also selects the values that tab completion offers.
        """
        defaults: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
        self.arguments.append(self.add_argument(*names.split(), help=help, **defaults | options))
        return self

    def add_command(self, name: str, help: str) -> "MagicParser":
        """Add a subcommand, and return its parser."""
        self._subparsers_action = self._subparsers_action or self.add_subparsers(dest="command", metavar="COMMAND")
        self.commands[name] = self._subparsers_action.add_parser(
            name, help=help, description=help, prog=f"{self.prog} {name}"
        )
        return self.commands[name]

    def parse_line(self, line: str) -> argparse.Namespace | None:
        """Parse the arguments in `line`. If they include `--help`, print the help and return None.

        Raises:
            InputError: If a subcommand, option or value is invalid.
        """
        is_system_command = self.prog == "%agent" and re.match(r"\s*system\s", line)
        words = _split_system_command(line) if is_system_command else _split_words(line)
        command = words[0] if words and not words[0].startswith("-") else None
        if self.commands and command and command not in self.commands:
            suggestion = suggest_name(command, self.commands)
            raise InputError(f"{self.prog} has no command {command!r}.{suggestion} See `{self.prog} --help`.")
        parser = self.commands.get(command or "", self)
        has_separator = "--" in words  # The words after "--" are positional, even if they look like options.
        if not has_separator and {"-h", "--help"} & set(words):
            parser.print_help()
            return None
        if parser is self:
            options, unknown_words = self.parse_known_args(words)
            if late_command := getattr(options, "command", None):  # Its defaults would replace the earlier options.
                self.error(f"the command must come first, as in `{self.prog} {late_command} {words[0]} …`")
        else:
            # Intermixed parsing allows options before an optional positional, such as a trigger's prompt.
            parse = parser.parse_known_args if has_separator else parser.parse_known_intermixed_args
            options, unknown_words = parse(words[1:], argparse.Namespace(command=command))
        if unknown_words:
            parser._reject_argument(unknown_words[0])
        return options

    def _reject_argument(self, word: str) -> NoReturn:
        """Raise `InputError` for the unrecognized argument `word`."""
        if self.prog == "%agent key":  # `word` may be an API key, so the message omits it.
            self.error("do not type the key on the line, where the notebook would save it")
        if word.startswith("-"):
            flags = [flag for action in self.arguments for flag in action.option_strings]
            raise InputError(f"{self.prog} has no option {word}.{suggest_name(word, flags)} See `{self.prog} --help`.")
        remedy = "Put the prompt on the lines below" if self.prog == "%%agent" else "Put text with spaces in quotes"
        raise InputError(f"{self.prog} did not expect {word!r}. {remedy}, or see `{self.prog} --help`.")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{self.prog}: {message}. See `{self.prog} --help`.")


def _split_words(line: str) -> list[str]:
    """Split `line` into unquoted words, up to a `#` comment. Treat `COMMAND?` as `COMMAND --help`."""
    line = re.sub(r"^(\s*[a-z]+)\?\s*$", r"\1 --help", line)
    words = []
    for option_prefix, double_quoted, single_quoted, unquoted in _WORD_PATTERN.findall(line):
        if unquoted == "#":
            break
        if unquoted.startswith(("'", '"')):
            raise InputError("A quote on the magic's line is not closed. Close it, with a space after it.")
        words.append(option_prefix + (double_quoted.replace('\\"', '"') or single_quoted or unquoted))
    return words


def _split_system_command(line: str) -> list[str]:
    """Split an `%agent system` line. The instructions are one word, which may contain unbalanced quotes."""
    chat_pattern = r"(?:-c|--chat)[ =]+(\S+)"
    match = re.fullmatch(rf"(?s)\s*system\s+(?:{chat_pattern}\s*)?(.*?)(?:\s+{chat_pattern})?\s*", line)
    assert match
    leading_chat, text, trailing_chat = match.groups()
    chat_name = leading_chat or trailing_chat
    words = ["system", "-c", chat_name] if chat_name else ["system"]
    if text in ("-h", "--help", ""):
        return words + text.split()
    if quoted := re.fullmatch(r"(?s)\"([^\"]*)\"|'([^']*)'", text):
        text = quoted[quoted.lastindex or 0]
    elif trailing_chat:
        raise InputError(
            f"`-c {chat_name}` after unquoted instructions is ambiguous. Put it before them, or put them in quotes."
        )
    return [*words, "--", text]


@functools.cache
def get_agent_cell_parser() -> MagicParser:
    """Ask the agent. The cell's body is the prompt, and {{name}} sends a variable. See `%%agent --help`."""
    parser = (
        MagicParser(
            "%%agent", description="Ask the agent. The cell's body is the prompt, and {{name}} sends a variable."
        )
        .add("-m --model", "use this model for this turn, in the same conversation", "MODEL")
        .add("-c --chat", "use this chat, which is created on first use", "CHAT")
        .add("-o --out", "assign the Turn, the value of --schema or the DataFrame of --each to this variable", "VAR")
        .add(
            "-a --attach",
            "attach an image, PDF, audio, video, notebook or text file, or with --each {{row}}; repeatable",
            "FILE",
            action="append",
            default=[],
        )
        .add(
            "--cells",
            "also send the N cells above, or all of them, with their outputs and plots",
            "N",
            type=lambda text: int(text) if text.isdecimal() else text,
            default=0,
        )
        .add("--schema", "a type such as list[Item], or a JSON-schema dict; the answer is a validated value", "TYPE")
        .add("--code", "insert the answer's code in a new cell below, without running it")
        .add("--keep", "convert the question, the answer and the executed code to ordinary cells")
        .add("--each", "send the prompt once per row, with {{row}}, or per file of docs/ or a glob", "FRAME")
        .add("--over", "produce one answer from all rows of a DataFrame, Series or list", "FRAME")
        .add(
            "--match",
            "find each left row's match in the right table, by the prompt's criterion",
            ("LEFT", "RIGHT"),
            nargs=2,
        )
        .add("--dedupe", "group the rows that are duplicates by the prompt's criterion", "FRAME")
        .add("--rank", "return the best rows by the prompt's criterion", "FRAME")
    )
    table_options.add_flags(parser.add)
    return (
        parser.add("--preview", "show the request without sending it")
        .add("--raw", "send {{…}} literally, without substituting variables")
        .add("--background", "return from the cell immediately, and stream the answer in the background")
        .add("--again", "send a new request even if the answer is cached")
        .add("--append", "add a turn instead of replacing this cell's previous turn")
    )


@functools.cache
def get_agent_line_parser() -> MagicParser:
    """Show or change a chat. See `%agent --help`."""
    parser = MagicParser("%agent", description="With no command, show the chat's model, tools, turns and tokens.")
    parser.add("-c --chat", "show this chat", "CHAT")

    def add_chat_command(name: str, help: str) -> MagicParser:
        return parser.add_command(name, help).add("-c --chat", "apply the command to this chat", "CHAT")

    use = add_chat_command("use", "set the model, keeping the conversation")
    use.add("model", "PROVIDER/NAME, local, or local/FILE.gguf", "MODEL")
    for option in model_options.MODEL_OPTIONS:
        use.add(option.flag, option.help, option.metavar, **option.argparse_options)

    key = parser.add_command("key", "prompt for an API key without echoing it, and keep it in memory")
    key.add("provider", "gemini, openai, anthropic, azure, openrouter, or an environment variable name", "PROVIDER")

    system = add_chat_command("system", "set or show the chat's system instructions")
    system.add("text", 'the instructions, up to the end of the line; "" clears them', "TEXT", nargs="?")

    history = add_chat_command("history", "return a DataFrame with one row per step")
    history.add("--all", "include turns that are out of the context")

    usage = add_chat_command("usage", "return a DataFrame with one row per turn")
    usage.add("--total", "return one row of totals")
    usage.add("--all", "include every chat and trigger of this notebook, also from earlier kernels")
    usage.add("--project", "return the sums of all notebooks, scripts and triggers; required by the options below")
    usage.add("directory", usage_options.DIRECTORY_HELP, "DIRECTORY", nargs="?")
    for flag, metavar, help_text in usage_options.VALUE_OPTIONS:
        usage.add(flag, help_text, metavar)
    usage.add("--csv", usage_options.CSV_HELP)

    add_chat_command("panel", "show a live widget with History, Usage and Triggers tabs")

    tools = add_chat_command("tools", "list, add or remove tools")
    tools.add("action", "add or remove", "ACTION", nargs="?", choices=("add", "remove"))
    tools.add("names", "notebook functions, run_python, read_notebook, or the SDK's built-in tools", "TOOL", nargs="*")

    allow = add_chat_command("allow", "let this chat's cells call these tools without approval")
    allow.add("names", "the tool names; for an MCP server, SERVER/TOOL or SERVER/*", "TOOL", nargs="+")

    config = add_chat_command("config", "apply the settings of an SDK AgentConfig")
    config.add("variable", "the variable that holds the config", "VAR")

    fix = add_chat_command("fix", "explain the last error and propose a corrected cell")
    fix.add("-m --model", "use this model", "MODEL")
    fix.add("--again", "send a new request, and insert another cell")

    add_chat_command("keep", "convert the last turn to ordinary cells")
    add_chat_command("budget", "set or show the chat's spending limit, after which requests are rejected").add(
        "amount",
        "tokens such as 50k, or dollars such as $5; add /day or /month to limit the whole store; "
        "off, off/day or off/month removes a limit",
        "AMOUNT",
        nargs="?",
        type=lambda text: text if text.partition("/")[0] == "off" else parse_budget(text),
    )
    add_chat_command("stop", "stop the running turn and the queued turns")
    add_chat_command("undo", "remove the last turn from the context")
    add_chat_command("reset", "start an empty conversation, keeping the settings and the usage")
    add_chat_command("fork", "copy the chat").add("name", "the name of the new chat", "NAME")
    parser.add_command("switch", "change the current chat").add("name", "the chat, created if it is new", "CHAT")

    resume = add_chat_command("resume", "reopen a conversation of this notebook from an earlier kernel")
    resume.add("id", "a conversation ID from --list; by default the most recent", "ID", nargs="?")
    resume.add("--list", "return a DataFrame of the conversations that can be resumed")

    record = parser.add_command("record", "also save answers to a record file, which replays them with no API key")
    record.add("file", "a path such as answers.jsonl, or off; by default the current record file", "FILE", nargs="?")
    record.add("--prune", "delete this notebook's entries that this kernel has not used")

    add_chat_command("export", "write the conversation as Markdown").add("file", "a path such as chat.md", "FILE")

    label = parser.add_command("label", "show a form for labelling random rows, which are the ground truth of a score")
    label.add("frame", "a DataFrame, Series or list", "FRAME")
    label.add("--schema", "a type whose fields are Literal, Enum, bool or lists of those", "TYPE", required=True)
    label.add("-o --out", "assign the labels to this variable, as a DataFrame that stays current", "VAR", required=True)
    label.add("--sample", "draw N rows, the same as --each with --sample N; by default all", "N", type=int)
    label.add("--file", "save each label in this file; by default labels.jsonl", "FILE", default="labels.jsonl")

    batches = parser.add_command("batches", "return a DataFrame of the store's batches, or cancel one")
    batches.add("action", "cancel", "ACTION", nargs="?", choices=("cancel",))
    batches.add("batch_id", "the id of the batch to cancel; its finished rows are kept", "ID", nargs="?")

    store = parser.add_command("store", "show the contents of the store, or clear its caches")
    store.add("action", "clear", "ACTION", nargs="?", choices=("clear",))
    store.add("cache_names", "records, snapshots or marks; by default all three", "KIND", nargs="*")
    return parser


@functools.cache
def get_trigger_parser() -> MagicParser:
    """Run the agent in the background. With %%trigger the body is the prompt. See `%trigger --help`."""
    parser = MagicParser(
        "%trigger", description="Run the agent in the background. With %%trigger, the cell's body is the prompt."
    )

    def add_prompt_command(name: str, help: str, source_metavar: str = "", source_help: str = "") -> MagicParser:
        """Add a subcommand that defines a trigger with a prompt, and return its parser."""
        command = parser.add_command(name, help)
        command.add("name", "the trigger's name; an existing trigger with this name is replaced", "NAME")
        if source_metavar:
            command.add("source", source_help, source_metavar)
        command.add("prompt", "the prompt, in quotes", "PROMPT", nargs="?")
        command.add("--call", "call this function for each event; its return value is {{result}}", "FUNC")
        _add_conversation_options(command)
        _add_run_options(command)
        return command

    cron = add_prompt_command(
        "cron", "fire on a schedule", "SCHEDULE", "five cron fields in quotes, or an alias such as @daily"
    )
    cron.add("--tz", "the time zone; by default the local one", "ZONE")
    cron.add("--catch-up", "fire once if scheduled times were missed while no kernel was running")

    add_prompt_command("every", "fire at an interval", "INTERVAL", "30s, 5m, 1h30m, or a number of seconds")

    watch = add_prompt_command(
        "watch",
        "fire when files are saved; the prompt can use {{files}} and {{changes}}",
        "PATH",
        "a file or directory",
    )
    watch.add("--glob", "watch only the files that match this pattern; repeatable", "PATTERN", action="append")

    webhook = add_prompt_command(
        "webhook",
        "fire on a POST request; the prompt can use {{body}} and {{headers}}",
        "URL_PATH",
        "a path such as /triggers/issue",
    )
    _add_server_options(webhook)
    webhook.add("--secret-env", "the environment variable with the secret; by default one is generated", "VARIABLE")
    webhook.add("--open", "accept requests with no secret")

    reaction = add_prompt_command(
        "reaction",
        "fire on a Slack reaction; the prompt can use {{message}}, {{channel}} and {{reaction}}",
        "EMOJI",
        "an emoji name such as robot_face",
    )
    reaction.add("--channel", "fire only in this channel; repeatable", "ID", action="append")

    cell = add_prompt_command(
        "cell", "fire when a long-running cell ends; the prompt can use {{cell.code}}, .output, .error and .seconds"
    )
    cell.add("--longer-than", "the minimum duration; by default 1m, or none with --failed", "INTERVAL")
    cell.add("--failed", "fire only when the cell fails")

    add = parser.add_command("add", "run an SDK trigger").add("name", "the variable that holds the trigger", "VAR")
    _add_conversation_options(add)
    _add_run_options(add)

    load = parser.add_command("load", "run the triggers of a JSON file")
    load.add("file", "a path such as sandstorm.json", "FILE")
    _add_run_options(load)
    _add_server_options(load)

    parser.add_command("list", "return a DataFrame of the triggers")
    runs = parser.add_command("runs", "return a DataFrame of the triggers' runs")
    runs.add("name", "include only this trigger's runs", "TRIGGER", nargs="?")

    test = parser.add_command("test", "fire a trigger now, and stream the reply into this cell")
    test.add("name", "the trigger", "TRIGGER")
    test.add("--data", "the event data: a webhook's body, a reaction's message or a watch's changes", "JSON")

    retry = parser.add_command("retry", "retry failed events").add("name", "the trigger", "TRIGGER")
    retry.add("runs", "the IDs of the failed runs; by default all", "RUN", nargs="*", type=int)

    for name, help in {
        "pause": "pause a trigger, and queue its events",
        "resume": "resume a trigger, and process its queued events",
        "remove": "stop a trigger, and discard its queued events",
    }.items():
        parser.add_command(name, help).add("name", "the trigger", "TRIGGER")
    parser.add_command("panel", "show a live widget with all the triggers")
    return parser


def _add_conversation_options(command: MagicParser) -> None:
    command.add("-c --chat", "run in this chat instead of a dedicated one; not for webhooks and reactions", "CHAT")
    command.add("--schema", "a type such as list[Item], or a JSON-schema dict; each reply is a validated value", "TYPE")
    command.add("--alert-if", "evaluate this condition on each run, and notify only when the result changes", "TEXT")
    command.add("--fresh", "start a new conversation for each run")


def _add_run_options(command: MagicParser) -> None:
    command.add("-m --model", "the model; by default the chat's", "MODEL")
    command.add(
        "--allow", "a tool that runs may call without approval; repeatable", "TOOL", action="append", default=[]
    )
    command.add(
        "--notify",
        "send each reply to file:PATH, or to the Apprise URL in this variable; repeatable",
        "TARGET",
        action="append",
        default=[],
    )
    command.add("--on-reply", "call this function with each answered Turn", "FUNC")
    command.add("--while-busy", "keep running while a cell blocks the kernel; implies --fresh and no tools")
    command.add(
        "--budget",
        "the daily limit in tokens or dollars, after which events are queued; 1m by default",
        "AMOUNT",
        type=parse_budget,
    )


def _add_server_options(command: MagicParser) -> None:
    command.add("--port", "the port to listen on; 8765 by default, and 0 selects a free port", "PORT", type=int)
    command.add("--host", "the address to listen on; 127.0.0.1 by default", "HOST")
