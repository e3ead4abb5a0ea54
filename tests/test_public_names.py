"""The documented and stored names. They are strings, so that a refactoring tool cannot rename them.

A name may be added to the package, but none may be removed or renamed.
"""

import argparse
import inspect
import operator
import re
import sqlite3
import subprocess
import sys
import typing
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

import agsdk_notebook
from agsdk_notebook import cli
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.magics import parsers
from agsdk_notebook.sessions import Session
from tests.support.provider import make_tool_call

EXPORTS = """AgentError BudgetError Chat InputError ModelError NotRecordedError PageError Quote StoppedError
    StoreError TriggerError Turn current freeze history_frame run_notebook run_sync sdk_models session set_key
    show usage_frame compare estimate_shares evaluate"""
ASK_KEYWORDS = "prompt model attach cells schema code raw again append variables over max_cost concurrency"
TRIGGER_KEYWORDS = "chat fresh model allow on_reply while_busy budget call schema notify alert_if"
#: The parameters of each callable, by its path from the namespace of `test_callable_has_documented_parameters`.
PARAMETERS = {
    "package.Chat": "model name system tools budget",
    "package.compare": "first second truth field",
    "package.estimate_shares": "predicted truth field",
    "package.evaluate": "predicted truth field",
    "package.current": "name",
    "package.freeze": "notebook out",
    "package.history_frame": "conversation",
    "package.run_notebook": "notebook out allow replay_only",
    "package.run_sync": "awaitable",
    "package.sdk_models": "",
    "package.set_key": "provider key",
    "package.show": "response",
    "package.usage_frame": "conversation",
    "chat.ask": ASK_KEYWORDS,
    "chat.start": ASK_KEYWORDS,
    "chat.preview": ASK_KEYWORDS,
    "chat.match": "left right prompt candidates embed sample truth batch max_cost concurrency model again variables",
    "chat.dedupe": "frame prompt candidates embed max_cost concurrency model again variables",
    "chat.rank": "frame prompt top max_cost concurrency model again variables",
    "chat.use": "model",
    "chat.history_frame": "all",
    "chat.usage_frame": "total all project directory since until by csv",
    "chat.tools_frame": "",
    "chat.list_mcp_tools": "",
    "chat.tools.add": "",
    "chat.tools.remove": "",
    "chat.tools.allow": "",
    "chat.stop": "",
    "chat.undo": "",
    "chat.reset": "",
    "chat.conversation.chat": "",
    "chat.conversation.send": "",
    "chat.conversation.receive_steps": "",
    "session.batches": "",
    "session.cancel_batch": "id",
    "session.card": "trigger",
    "session.clear_store": "",
    "session.close": "",
    "session.configure": "",
    "session.conversations": "",
    "session.export": "file chat",
    "session.fix": "",
    "session.fork": "name",
    "session.insert_code": "",
    "session.keep": "",
    "session.label": "frame schema sample file",
    "session.panel": "",
    "session.record": "file prune",
    "session.resume": "name id",
    "session.store": "",
    "session.switch": "name",
    "session.triggers.add": f"name function {TRIGGER_KEYWORDS}",
    "session.triggers.cell": f"name prompt longer_than failed {TRIGGER_KEYWORDS}",
    "session.triggers.cron": f"name schedule prompt tz catch_up {TRIGGER_KEYWORDS}",
    "session.triggers.every": f"name interval prompt {TRIGGER_KEYWORDS}",
    "session.triggers.load": f"path host port {TRIGGER_KEYWORDS}",
    "session.triggers.reaction": f"name emoji prompt channel {TRIGGER_KEYWORDS}",
    "session.triggers.watch": f"name path prompt glob {TRIGGER_KEYWORDS}",
    "session.triggers.webhook": f"name path prompt secret_env open host port {TRIGGER_KEYWORDS}",
    "session.triggers.list": "",
    "session.triggers.pause": "name",
    "session.triggers.remove": "name",
    "session.triggers.resume": "name",
    "session.triggers.retry": "name",
    "session.triggers.runs": "name",
    "session.triggers.test": "name data",
}

MODEL_FLAGS = """--base-url --key-env --api --header --thinking --temperature --max-tokens --context-window
    --param --priced-as --rpm --tpm"""
RUN_FLAGS = "-m --model --allow --notify --on-reply"
LOAD_FLAGS = f"{RUN_FLAGS} --while-busy --budget"
ADD_FLAGS = f"{LOAD_FLAGS} -c --chat --schema --alert-if --fresh"
SOURCE_FLAGS = f"{ADD_FLAGS} --call"
FLAGS = {
    "%%agent": """-m --model -c --chat -o --out -a --attach --cells --schema --code --keep --each --limit --sample
        --truth --over --pack
        --votes --batch --max-cost --concurrency --preview --raw --background --again --append
        --match --dedupe --rank --candidates --embed --top --tool""",
    "%agent": "-c --chat",
    "%agent allow": "-c --chat",
    "%agent batches": "",
    "%agent budget": "-c --chat",
    "%agent config": "-c --chat",
    "%agent export": "-c --chat",
    "%agent fix": "-c --chat -m --model --again",
    "%agent fork": "-c --chat",
    "%agent history": "-c --chat --all",
    "%agent keep": "-c --chat",
    "%agent key": "",
    "%agent label": "--schema -o --out --sample --file",
    "%agent panel": "-c --chat",
    "%agent record": "--prune",
    "%agent reset": "-c --chat",
    "%agent resume": "-c --chat --list",
    "%agent stop": "-c --chat",
    "%agent store": "",
    "%agent switch": "",
    "%agent system": "-c --chat",
    "%agent tools": "-c --chat",
    "%agent undo": "-c --chat",
    "%agent usage": "-c --chat --total --all --project --since --until --by --csv",
    "%agent use": f"-c --chat {MODEL_FLAGS}",
    "%trigger add": ADD_FLAGS,
    "%trigger cell": f"{SOURCE_FLAGS} --longer-than --failed",
    "%trigger cron": f"{SOURCE_FLAGS} --tz --catch-up",
    "%trigger every": SOURCE_FLAGS,
    "%trigger list": "",
    "%trigger load": f"{LOAD_FLAGS} --port --host",
    "%trigger panel": "",
    "%trigger pause": "",
    "%trigger reaction": f"{SOURCE_FLAGS} --channel",
    "%trigger remove": "",
    "%trigger resume": "",
    "%trigger retry": "",
    "%trigger runs": "",
    "%trigger test": "--data",
    "%trigger watch": f"{SOURCE_FLAGS} --glob",
    "%trigger webhook": f"{SOURCE_FLAGS} --port --host --secret-env --open",
    "agsdk check": MODEL_FLAGS,
    "agsdk usage": "--since --until --by --csv",
    "agsdk freeze": "-o --out",
    "agsdk run": "-o --out --allow --replay-only",
    "agsdk serve": f"{RUN_FLAGS} --port --host",
    "agsdk trigger list": "--config",
    "agsdk trigger test": f"{RUN_FLAGS} --config --data",
}

USAGE_FIELDS = """prompt_tokens cached_tokens cache_write_tokens output_tokens thought_tokens total_tokens
    replayed_tokens cost_usd"""
HISTORY_COLUMNS = "turn step time origin source type status content thinking tool arguments result error compacted"
USAGE_COLUMNS = f"turn time origin model status {USAGE_FIELDS} seconds"
#: The columns of the DataFrame that each expression returns.
COLUMNS = {
    "chat.history": HISTORY_COLUMNS,
    "chat.history_frame(all=True)": f"{HISTORY_COLUMNS} set_aside",
    "chat.usage": USAGE_COLUMNS,
    "chat.usage_frame(all=True)": f"chat {USAGE_COLUMNS}",
    "chat.usage_frame(total=True)": f"turns {USAGE_FIELDS} seconds uncounted_turns unpriced_turns",
    "chat.tools_frame()": "name asks description",
    "session.conversations()": "id chat updated turns first last",
    "session.store()": "kind items megabytes clearable",
    "session.triggers.list()": "name type details state next_fire runs pending last_error",
    "session.triggers.runs()": """id trigger fired status attempts prompt reply total_tokens seconds error value alert
        delivered notes event""",
}
#: A trigger stores the class name of each failure that it has reported.
STORED_ERROR_NAMES = """AgentError BudgetError CallCapError ChatBudgetError InputError ModelError NotReadyError
    NotRecordedError StoreError TooLongError TriggerError _LockedError"""


def find_missing(names, actual):
    """Return the whitespace-separated `names` that are not in `actual`."""
    return [name for name in names.split() if name not in actual]


def get_parameter_names(function):
    """Return the names of the parameters of `function`, including the keys of `**options: Unpack[...]`."""
    names = set()
    for parameter in inspect.signature(function).parameters.values():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            names.update(typing.get_args(parameter.annotation)[0].__annotations__)
        else:
            names.add(parameter.name)
    return names


def get_attributes(value, names):
    return [getattr(value, name) for name in names.split()]


def add(a: int, b: int):
    return a + b


def test_package_exports_documented_names():
    assert find_missing(EXPORTS, agsdk_notebook.__all__) == []
    assert all(map(callable, get_attributes(agsdk_notebook, EXPORTS)))


@pytest.mark.parametrize("path", PARAMETERS)
async def test_callable_has_documented_parameters(session, path):
    namespace = argparse.Namespace(package=agsdk_notebook, session=session, chat=session.current_chat)
    assert find_missing(PARAMETERS[path], get_parameter_names(operator.attrgetter(path)(namespace))) == []


@pytest.mark.parametrize("command", FLAGS)
def test_command_has_documented_flags(command, capsys):
    program, *words = command.split()
    get_parser = {
        "%%agent": parsers.get_agent_cell_parser,
        "%agent": parsers.get_agent_line_parser,
        "%trigger": parsers.get_trigger_parser,
        "agsdk": cli.build_parser,
    }[program]
    with pytest.raises(SystemExit) as exit_info:
        get_parser().parse_args([*words, "--help"])
    assert exit_info.value.code == 0
    usage_and_options = re.findall(r"(?m)(?:^  |, |\[)(--?[\w-]+)", capsys.readouterr().out)
    assert find_missing(FLAGS[command], usage_and_options) == []


@pytest.mark.parametrize("expression", COLUMNS)
async def test_dataframe_has_documented_columns_in_order(session, expression):
    expected = COLUMNS[expression].split()
    frame = eval(expression, {"session": session, "chat": session.current_chat})
    assert [column for column in frame.columns if column in expected] == expected


async def test_use_takes_documented_keywords(chat, provider):
    settings = {
        "base_url": f"{provider.url}/v1",
        "key_env": "GATEWAY_KEY",
        "api": "responses",
        "headers": {"X-Team": "TEAM_ID"},
        "thinking": "low",
        "temperature": None,
        "max_tokens": 2000,
        "context_window": 9000,
        "priced_as": "gpt-6-luna",
        "rpm": 60,
        "tpm": 9000,
    }
    chat.use("openai/deployment", **settings)
    assert str(chat.model) == "openai/deployment"


@pytest.fixture
async def turn(chat, provider):
    """Return a completed turn of `chat` that has one tool call."""
    chat.tools.add(add)
    provider.enqueue(make_tool_call("add", a=1, b=2), "Three.")
    return await chat.start("Add.")


async def test_started_turn_has_documented_stop_method(chat):
    turn_run = chat.start("Hi")
    await turn_run
    assert callable(*get_attributes(turn_run, "stop"))


async def test_chat_has_documented_attributes(chat):
    assert get_attributes(chat, "system budget") == ["", None]


def test_agent_error_has_documented_turn_attribute():
    assert get_attributes(agsdk_notebook.AgentError(), "turn") == [None]


async def test_turn_has_documented_attributes(turn):
    assert get_attributes(turn, "text thoughts value status error omissions") == ["Three.", "", None, "done", None, []]


async def test_tool_call_has_documented_attributes(turn):
    [tool_calls] = get_attributes(turn, "tool_calls")
    assert get_attributes(tool_calls[0], "tool arguments result error") == ["add", {"a": 1, "b": 2}, "3", None]


async def test_turn_usage_has_documented_attributes_equal_to_usage_columns(chat, turn):
    [usage] = get_attributes(turn, "usage")
    assert get_attributes(usage, USAGE_FIELDS) == [
        chat.usage[name].replace({pd.NA: None})[0] for name in USAGE_FIELDS.split()
    ]


async def test_history_has_documented_values(chat, turn):
    assert chat.history[["origin", "source", "type", "status"]].to_numpy().tolist() == [
        ["cell", "USER", "TEXT_RESPONSE", "DONE"],
        ["cell", "MODEL", "TOOL_CALL", "DONE"],
        ["cell", "MODEL", "TEXT_RESPONSE", "DONE"],
    ]


async def test_each_has_documented_keywords_columns_and_attrs(chat, provider):
    provider.default_reply = "yes"
    unset = dict.fromkeys(["schema", "limit", "sample", "max_cost", "concurrency", "model", "variables"])
    options = unset | {"truth": "label", "attach": (), "again": False}
    result = await chat.each(pd.DataFrame({"n": [1], "label": ["yes"]}), "Row {{row}}", **options)
    assert find_missing("answer error agrees", result.columns) == []
    assert find_missing("prompt model schema total_tokens replayed_tokens cost_usd omissions score", result.attrs) == []
    score_keys = "field column scored agreed agreement interval no_truth unanswered cost_per_1000_rows confusion"
    assert find_missing(f"{score_keys} kappa labels not_predicted", result.attrs["score"]) == []


async def test_store_lists_documented_kinds(session):
    assert find_missing("records snapshots marks history runs", list(session.store()["kind"])) == []


async def test_triggers_have_documented_types_states_and_attributes(session):
    triggers = session.triggers
    await triggers.cron("a", "@yearly", "Prompt")
    await triggers.every("b", "1h", "Prompt")
    await triggers.watch("c", "data", "Prompt")
    await triggers.webhook("d", "/d", "Prompt", port=0)
    triggers.pause("d")
    assert triggers.list()[["type", "state"]].to_numpy().tolist() == [
        ["cron", "active"],
        ["every", "active"],
        ["watch", "active"],
        ["webhook", "paused"],
    ]
    assert all(operator.attrgetter("source.url", "source.secret")(triggers["d"]))


async def test_trigger_without_a_notebook_has_the_released_owner(provider, tmp_path):
    session = Session(Workspace(tmp_path))
    await session.triggers.every("tick", "1h", "Prompt")
    await session.close()
    with closing(sqlite3.connect(".agsdk/store.db")) as database:
        assert database.execute("SELECT owner FROM triggers").fetchall() == [("unnamed-cb92eb46c104",)]


@pytest.mark.slow
@pytest.mark.compatibility
def test_saved_curl_line_still_reads_its_secret(tmp_path):
    Path("sandstorm.json").write_text('{"triggers": [{"name": "hook", "secret": "abc"}]}')
    code = "import sys, agsdk_notebook.triggers.file as m; print(m.secret_of(*sys.argv[1:]))"
    assert subprocess.check_output([sys.executable, "-c", code, "sandstorm.json", "hook", tmp_path]) == b"abc\n"


async def test_stored_error_class_names_exist(session):
    session.triggers.list()  # The modules of triggers are imported on first use.
    classes = [agsdk_notebook.AgentError]
    for error_class in classes:
        classes += error_class.__subclasses__()
    assert find_missing(STORED_ERROR_NAMES, [error_class.__name__ for error_class in classes]) == []


@pytest.mark.parametrize("line", ['instructions = "Be brief."', 'instructions_file = "rules.md"'])
async def test_project_file_takes_documented_keys(chat, monkeypatch, line):
    monkeypatch.delenv("AGSDK_MODEL")
    Path("rules.md").write_text("Be brief.")
    Path("agsdk.toml").write_text(f'model = "openai/gpt-4.1"\nbudget = 900\nrpm = 60\ntpm = 9000\n{line}')
    assert str(chat.model) == "openai/gpt-4.1"
    assert chat.system == "Be brief."
    assert chat.budget == 900


def test_source_reads_documented_environment_variables():
    source = "".join(path.read_text() for path in Path(agsdk_notebook.__file__).parent.rglob("*.py"))
    names = "AGSDK_HOME AGSDK_MODEL AGSDK_REPLAY AGSDK_STALL_SECONDS SLACK_API_URL SLACK_APP_TOKEN SLACK_BOT_TOKEN"
    assert find_missing(names, re.findall(r'"([A-Z_]+)"', source)) == []


def test_notebook_tools_have_documented_names_and_parameters(kernel, provider):
    kernel.run("%%agent\nHello.")
    functions = [tool["function"] for tool in provider.requests[0].body["tools"]]
    parameters = {function["name"]: list(function["parameters"]["properties"]) for function in functions}
    # A recorded call has the parameters' names.
    expected = {"run_python": "code", "read_notebook": "cells", "inspect": "name", "edit_cell": "cell new_source"}
    for name, names in expected.items():
        assert find_missing(names, parameters[name]) == []
