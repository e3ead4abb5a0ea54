"""Run the cases in `fixtures/replay-keys/cases.toml` and capture the text that is hashed into their replay keys.

The capture wraps `hashlib.sha256` and the cases use only documented interfaces, so both work on any release.
To write `expected.json`, unpack the last release and run `python -m tests.support.replay_keys RELEASE_DIRECTORY`.
"""

import ast
import asyncio
import contextlib
import hashlib
import inspect
import json
import linecache
import os
import re
import sys
import tempfile
import tomllib
from pathlib import Path
from unittest import mock

from tests.support.documents import SavedNotebook
from tests.support.forms import answer_forms
from tests.support.kernels import KernelDriver
from tests.support.provider import MockProvider, MockReply

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "replay-keys"
CASES = tomllib.loads((FIXTURE_DIRECTORY / "cases.toml").read_text())
#: Each value case is a script that sends that value.
SCRIPTS = {
    f"value: {name}": f'await Chat().ask("Value: {{{{value}}}}", variables={{"value": {expression}}})'
    for name, expression in CASES["values"].items()
} | CASES["scripts"]
#: The first item of each list that is hashed into the key of a mark.
MARK_PREFIXES = ("added", "approval", "inserted", "kept", "objection", "page", "reading")
_CAPTURE_IN_KERNEL = """
import hashlib as _hashlib, unittest.mock as _mock
_sha256 = _hashlib.sha256 = _mock.Mock(wraps=_hashlib.sha256)
"""


def get_reply(request):
    """Script the provider from the prompt. After a first line `Call:`, each line is a tool's name and arguments."""
    if request.messages[-1][0] == "tool":
        return "Done."
    if request.last_text.startswith("Call:"):
        lines = [line.partition(" ") for line in request.last_text.strip().splitlines()[1:]]
        return MockReply(tool_calls=[(name, json.loads(arguments or "{}")) for name, _, arguments in lines])
    if request.last_text.startswith("Disconnect"):
        return MockReply("Partial", finish_reason="drop")
    if reply := re.search(r"(?m)^Reply: (.*)", request.last_text):
        return reply[1]
    return MockReply("OK.", thoughts="A thought.")


@contextlib.contextmanager
def capture_keys():
    """Yield a list that, on exit, holds the lines of the replay keys that this process computed."""
    lines = []
    with mock.patch("hashlib.sha256", wraps=hashlib.sha256) as sha256:
        yield lines
    lines += _format_keys([call.args[0] for call in sha256.call_args_list if call.args], Path.cwd())


async def run_script(name):
    """Run the script case `name` in this process, and return the lines of its replay keys."""
    namespace = {"__name__": "case"}
    await _execute("<setup>", CASES["setup"], namespace)
    with capture_keys() as lines:
        await _execute(f"<{name}>", SCRIPTS[name], namespace)
    return lines


def run_notebooks(directory, **environment):
    """Run every notebook case in one kernel, and return a dict of the lines of each one's keys."""
    with contextlib.closing(KernelDriver(directory, **environment)) as kernel:
        notebook = SavedNotebook(lambda **_: kernel, directory / "work.ipynb")
        kernel.run("%load_ext agsdk_notebook")
        kernel.run(CASES["setup"])
        kernel.run(_CAPTURE_IN_KERNEL)
        return {name: _run_notebook(notebook, name) for name in CASES["notebooks"]}


def _run_notebook(notebook, name):
    case = CASES["notebooks"][name]
    kernel = notebook.kernel
    chat_name = re.sub(r"\W+", "-", name)
    for cell in list(notebook.cells):
        notebook.delete_cell(cell)
    entries = [{"source": entry} if isinstance(entry, str) else entry for entry in case["cells"]]
    for index, entry in enumerate(entries):
        notebook.add_cell(entry["source"], entry.get("type", "code")).id = f"{chat_name}-{index}"
    notebook.save()
    kernel.run(f"%agent switch {chat_name}\n%agent use openai/gpt-4o\n{case.get('before', '')}\n_sha256.reset_mock()")
    for cell, entry in zip(notebook.cells, entries, strict=True):
        if cell.cell_type == "code":
            execution = notebook.submit(cell, allow_stdin="answers" in entry)
            answer_forms(kernel, entry.get("answers", ()))
            assert kernel.wait_for_completion(execution).is_ok != entry.get("fails", False), (name, execution.reply)
        if entry.get("save"):
            notebook.save()
    hashed = kernel.evaluate("[_call.args[0] for _call in _sha256.call_args_list if _call.args]")
    directory = notebook.path.parent
    return _format_marks(hashed, directory) if case.get("marks") else _format_keys(hashed, directory)


async def _execute(filename, source, namespace):
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    result = eval(compile(source, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
    if inspect.isawaitable(result):
        await result


def _format_keys(hashed, directory):
    """Return the inputs of the replay keys as lines, without requests that a later request extends."""
    inputs = dict.fromkeys(data for data in hashed if data.startswith(b"{") and b'"messages": ' in data)
    keys = [json.loads(data) for data in inputs]
    lines = []
    for key in keys:
        if any(_extends(other["messages"], key["messages"]) for other in keys):
            continue
        # The model has the provider's port. The stores that releases made cover it.
        settings = {name: value for name, value in key.items() if name not in ("model", "messages")}
        settings = {name: value for name, value in settings.items() if value and value != ["", ""]}
        for item in (settings, *(part for message in key["messages"] for part in message)):
            lines += _format_item(item, directory)
    return lines


def _extends(messages, prefix):
    return len(messages) > len(prefix) and messages[: len(prefix)] == prefix


def _format_marks(hashed, directory):
    inputs = {data for data in hashed if data.startswith(tuple(f'["{name}"'.encode() for name in MARK_PREFIXES))}
    return sorted({"\\n".join(_format_item(json.loads(data), directory)) for data in inputs})


def _format_item(item, directory):
    """Return `item` as JSON, split at its newlines, with placeholders for what differs between machines."""
    text = json.dumps(item, ensure_ascii=False).replace(str(directory), "<directory>")
    text = re.sub(r"(.)\1{39,}", lambda run: f"<{len(run[0])} times {run[1]}>", text)
    text = re.sub(r"\b[0-9a-f]{64}\b", "<sha256>", text)
    text = re.sub(r"127\.0\.0\.1:\d+", "<host>", text)
    text = re.sub(r'(?<=\["page", ")[^"]+', "<client>", text)
    lines = text.split("\\n")
    if len(lines) > 120:
        middle = "\n".join(lines[20:-20])
        lines[20:-20] = [f"<{len(lines) - 40} lines with MD5 {hashlib.md5(middle.encode()).hexdigest()}>"]
    return lines


async def _run_scripts(directory):
    expected = {}
    for index, name in enumerate(SCRIPTS):
        (directory / str(index)).mkdir()
        with contextlib.chdir(directory / str(index)):
            expected[name] = await run_script(name)
    return expected


def write_expected(release):
    """Write `expected.json` from the package in the directory `release`."""
    assert "agsdk_notebook" not in sys.modules
    sys.path.insert(0, str(release))
    with tempfile.TemporaryDirectory() as directory, contextlib.closing(MockProvider()) as provider:
        provider.default_reply = get_reply
        os.environ.update(provider.environment, AGSDK_MODEL="openai/gpt-4o", PYTHONPATH=str(release))
        expected = asyncio.run(_run_scripts(Path(directory))) | run_notebooks(Path(directory))
    assert Path(sys.modules["agsdk_notebook"].__file__).is_relative_to(release)
    (FIXTURE_DIRECTORY / "expected.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    write_expected(Path(sys.argv[1]).resolve())
