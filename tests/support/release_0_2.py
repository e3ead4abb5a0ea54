"""The notebook and the triggers behind `fixtures/release-0.2.0`, and the script that has a release run them.

Unpack the release and run `python -m tests.support.release_0_2 RELEASE_DIRECTORY FIXTURE_DIRECTORY`.
All code that runs in the kernel uses only documented interfaces.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import sys
import tempfile
import urllib.request
from pathlib import Path

import nbformat

from tests.support.forms import answer_forms
from tests.support.kernels import KernelDriver, run_cli
from tests.support.provider import MockError, MockProvider, MockReply, make_tool_call
from tests.support.receivers import NotificationReceiver

#: The store's keys contain the provider's URL.
PORT = 18767
NOTEBOOK = "analysis.ipynb"
#: The tag of a cell with an edit or a note, which a record file cannot replay.
STORE_ONLY = "store-only"
TRIGGERS = """
calls = []
def count_rows():
    calls.append(1)
    return {"rows": 12}
%trigger webhook alerts /alerts "Level {{body.level}}" --alert-if "the level is high" --notify HOOK_URL --port 0
%trigger webhook digest /digest "Digest {{body.n}}" --notify HOOK_URL --port 0
%trigger webhook check /check "Check {{result}}" --call count_rows --notify HOOK_URL --port 0
%trigger watch drop data "Changed: {{changes.0.kind}}"
"""
_MODELS = {
    "chat": "openai/gpt-4o --temperature 0 --max-tokens 500",
    "gemini": "gemini/gemini-3.8-flash --thinking low",
    "responses": "azure/gpt-6-luna --rpm 6000",
    "messages": "anthropic/claude-sonnet-5",
}
_SETUP = """
import base64, dataclasses, pathlib, pandas as pd

def add(a: int, b: int) -> int:
    "Add two numbers."
    return a + b

def divide(n: int):
    return 1 / n

def get_log():
    return "x" * 21_000

@dataclasses.dataclass
class Size:
    width: int

dot = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
pathlib.Path("dot.png").write_bytes(base64.b64decode(dot))
rows, large, long = pd.DataFrame({"n": [1, 2, 3]}), pd.DataFrame({"n": range(1001)}), ["x" * 5000] * 4
log = []
"""
_CALLS = {
    "Use the tools.": [("add", {"a": 1, "b": 2}), ("add", {"a": "one"}), ("divide", {"n": 0}), ("invented", {})],
    "Read the notebook.": [("read_notebook", {}), ("inspect", {"name": "rows"})],
    "Get the log.": [("get_log", {})],
    "Propose 6.": [("edit_cell", {"cell": 3, "new_source": "rate = 6"})],
    "Propose 7.": [("read_notebook", {"cells": [3]}), ("edit_cell", {"cell": 3, "new_source": "rate = 7"})],
}


def _build_notebook():
    """Return the notebook, and for each cell id the answers to its forms."""
    notebook = nbformat.v4.new_notebook()
    answers = {}

    def add(cell_id, source, *cell_answers, tags=()):
        notebook.cells.append(nbformat.v4.new_code_cell(source.strip(), id=cell_id, metadata={"tags": list(tags)}))
        answers[cell_id] = cell_answers

    add("load", "%load_ext agsdk_notebook")
    add("setup", _SETUP)
    add("rate", "rate = 5\nrate")
    add("settings", "%agent use openai/gpt-4o\n%agent system Be brief.\n%agent budget 1m\n%agent tools add get_log")
    add("read", "%%agent\nRead the notebook.", ["Approve"])
    add("rejected", "%%agent\nPropose 6.", ["Reject"])
    add("approved", "%%agent -o approved\nRun: log.append('approved')", ["Approve"])
    add("denied", "%%agent\nRun: log.append('denied')", ["Deny"])
    add("fork", "%agent fork private", tags=[STORE_ONLY])
    add("accepted", "%%agent -c private\nPropose 7.", ["Accept"], tags=[STORE_ONLY])
    add("edited", "%%agent -c private\nRun: log.append('draft')", ["Edit", "log.append('edited')"], tags=[STORE_ONLY])
    add("noted", "%%agent -c private\nRun: log.append('noted')", ["Deny", "Not now."], tags=[STORE_ONLY])
    add("reset", "%agent reset")
    add("typed", "%%agent --schema Size -o size -a dot.png\nHow wide?")
    add("cut", "%%agent\nDescribe {{large}} and {{long}}")
    add("clipped", "%%agent\nGet the log.")
    for protocol, model in _MODELS.items():
        add(f"use-{protocol}", f"%agent switch {protocol}\n%agent use {model}\n%agent tools add add divide")
        add(f"tools-{protocol}", "%%agent\nUse the tools.")
        add(f"thanks-{protocol}", "%%agent\nThanks.")
    add("rows", "%%agent --each rows -o labels\nRow {{row.n}}")
    add("typed-rows", "%%agent --each rows --schema Size -m openai/gpt-4o -o sizes\nHow wide is {{row.n}}?")
    add("small", "%agent switch small\n%agent use openai/gpt-4o --context-window 2000\n%agent tools remove run_python")
    for index in range(3):
        add(f"fact-{index}", f"%%agent\nFact {index}. " + "lorem ipsum " * 200)
    add("over-rows", "%agent reset\nsome = large.head(250)")
    add("over", "%%agent --over some\nWhat stands out?")
    return notebook, answers


def get_reply(request):
    """Script the provider from the last message."""
    prompt = request.last_text.strip()
    if "Summarise" in request.system_prompt:
        return f"A summary of {len(prompt)} characters."
    if request.messages[-1][0] == "tool":
        return MockReply(f"The tool gave {prompt[-30:]}", thoughts="That is enough.")
    if prompt in _CALLS:
        return MockReply("Calling.", "A tool is needed.", _CALLS[prompt])
    if prompt.startswith("Run: "):
        return make_tool_call("run_python", code=prompt.removeprefix("Run: "))
    if prompt.startswith("How wide"):
        return '{"width": 3}'
    if prompt.startswith("Level"):
        return json.dumps({"reason": prompt.splitlines()[0], "alert": prompt.startswith("Level high")})
    return MockReply(f"re: {prompt[:20]}", thoughts="A thought.")


def run_all(kernel, cells, handle_forms):
    """Run `cells`, calling `handle_forms(cell_id, execution)` for each. Return the answers and the variables."""
    results = {}
    for cell in cells:
        execution = kernel.submit(cell.source, cell.id, deletedCells=[])
        handle_forms(cell.id, execution)
        assert kernel.wait_for_completion(execution).is_ok, (cell.id, execution.reply["evalue"])
        cell.outputs = nbformat.from_dict(execution.outputs)
        answers = [output for output in cell.outputs if _get_part(output) == "answer"]
        if answers and "--each" not in cell.source:
            results[cell.id] = "".join(output["data"]["text/plain"] for output in answers)
    variables = "[log, size.width, labels.answer.tolist(), sizes.width.tolist()]"
    return {"answers": results, "variables": kernel.evaluate(variables)}


def _get_part(output):
    return output.get("metadata", {}).get("agsdk", {}).get("part")


def read_history(kernel):
    """Resume each chat in a new kernel, and return its settings, history and usage."""
    history = {"all": _read_frame(kernel, "%agent usage --all")}
    for name in ("main", "private", "small", *_MODELS):
        kernel.run(f"%agent resume -c {name}\nfrom agsdk_notebook import current")
        history[name] = {
            "settings": kernel.evaluate("[str(current().model), current().system, current().budget]"),
            "history": _read_frame(kernel, "%agent history --all"),
            "usage": _read_frame(kernel, "%agent usage"),
        }
    return history


def _read_frame(kernel, magic):
    """Return the records of the DataFrame from `magic`, with times in UTC and long strings truncated."""
    kernel.run(f"frame = {magic}")
    records = json.loads(kernel.evaluate("frame.to_json(date_format='iso', orient='records')"))
    return [{key: value[:200] if isinstance(value, str) else value for key, value in row.items()} for row in records]


def read_runs(kernel):
    """Return the records of `%trigger runs`."""
    return _read_frame(kernel, "%trigger runs")


def post_event(kernel, name, body, secret=None):
    """POST `body` to the webhook trigger `name`, and return the secret that authenticated the request."""
    source = f"__import__('agsdk_notebook').session().triggers[{name!r}].source"
    url, generated_secret = kernel.evaluate(f"({source}.url, {source}.secret)")
    headers = {"X-Sandstorm-Trigger-Secret": secret or generated_secret}
    urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)).close()
    return secret or generated_secret


def _store_trigger_state(kernel, provider, receiver):
    """Leave a raised alert, a reported failure, a waiting delivery and a waiting event. Return a webhook's secret."""
    kernel.run(TRIGGERS)
    secret = post_event(kernel, "alerts", {"level": "high"})
    kernel.wait_until(lambda: [run["delivered"] for run in read_runs(kernel)] == ["HOOK_URL"])
    provider.enqueue(MockError(400, "Bad request."))
    post_event(kernel, "check", {})
    kernel.wait_until(lambda: len(receiver.notifications) == 2)
    receiver.is_down = True
    post_event(kernel, "digest", {"n": 1})
    kernel.wait_until(lambda: read_runs(kernel)[-1]["status"] == "undelivered")
    kernel.run("%trigger pause digest")
    post_event(kernel, "digest", {"n": 2})
    return secret


def freeze_notebook(path):
    """Run `agsdk freeze` on the cells above the reset, and return the type and source of each resulting cell."""
    notebook = nbformat.read(path, 4)
    del notebook.cells[[cell.id for cell in notebook.cells].index("reset") :]
    with tempfile.TemporaryDirectory() as directory:
        nbformat.write(notebook, Path(directory, "in.ipynb"))
        result = run_cli("freeze", "in.ipynb", "-o", "out.ipynb", cwd=directory)
        assert result.returncode == 0, result.stderr
        return [[cell.cell_type, cell.source] for cell in nbformat.read(Path(directory, "out.ipynb"), 4).cells]


@contextlib.contextmanager
def _start_kernel(directory, release):
    with contextlib.closing(KernelDriver(directory, NOTEBOOK)) as kernel:
        assert Path(kernel.evaluate("__import__('agsdk_notebook').__file__")).is_relative_to(release)
        kernel.run("%load_ext agsdk_notebook")
        yield kernel


def _run_notebook(kernel, directory, *, record):
    notebook, answers = _build_notebook()
    if record:
        notebook.cells = [cell for cell in notebook.cells if STORE_ONLY not in cell.metadata.tags]
        kernel.run("%agent record answers.jsonl")
    nbformat.write(notebook, directory / NOTEBOOK)
    results = run_all(kernel, notebook.cells, lambda cell_id, _: answer_forms(kernel, answers[cell_id]))
    nbformat.write(notebook, directory / NOTEBOOK)
    return results


def _write_store(release, fixture, directory, provider, receiver):
    (directory / "data").mkdir()
    (directory / "data" / "old.txt").write_text("old")
    with _start_kernel(directory, release) as kernel:
        expected = {"store": _run_notebook(kernel, directory, record=False)}
        expected["secret"] = _store_trigger_state(kernel, provider, receiver)
    shutil.copy(directory / NOTEBOOK, fixture)
    shutil.copytree(directory / ".agsdk/secrets", fixture / "store" / "secrets")
    with contextlib.closing(sqlite3.connect(directory / ".agsdk/store.db")) as database:
        database.execute("VACUUM INTO ?", [str(fixture / "store" / "store.db")])
    with _start_kernel(directory, release) as kernel:
        expected["runs"] = read_runs(kernel)
        expected["history"] = read_history(kernel)
    return expected


def write_fixture(release, fixture):
    """Write the directory `fixture` with the package in the directory `release`."""
    fixture.mkdir()
    with contextlib.ExitStack() as stack:
        provider = stack.enter_context(contextlib.closing(MockProvider(PORT)))
        provider.default_reply = get_reply
        receiver = stack.enter_context(contextlib.closing(NotificationReceiver()))
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(provider.environment, HOOK_URL=receiver.target_url, PYTHONPATH=str(release))
        for name in ("store", "record"):
            (directory / name).mkdir()
        expected = _write_store(release, fixture, directory / "store", provider, receiver)
        with _start_kernel(directory / "record", release) as kernel:
            expected["record"] = _run_notebook(kernel, directory / "record", record=True)
        shutil.copy(directory / "record" / "answers.jsonl", fixture)
        assert provider.validation_errors == []
    expected["frozen"] = freeze_notebook(fixture / NOTEBOOK)
    (fixture / "expected.json").write_text(json.dumps(expected) + "\n")
    for path in filter(Path.is_file, fixture.rglob("*")):
        for local_path in (directory, release, sys.prefix):
            assert str(local_path).encode() not in path.read_bytes(), f"{path} contains {local_path}"


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
