"""The notebook behind `fixtures/release-0.1.0`, and the script that runs it with that release.

Unpack the release and run `python -m tests.support.release_0_1 RELEASE_DIRECTORY FIXTURE_DIRECTORY`.
"""

import contextlib
import json
import re
import shutil
import sqlite3
import sys
import tempfile
import urllib.request
from pathlib import Path

import nbformat

from tests.support.kernels import KernelDriver
from tests.support.provider import MockProvider, MockReply, make_tool_call

#: Fixed, because a replay key includes the provider's URL.
PORT = 18766
MODELS = {"openai": "openai/gpt-4o", "gemini": "gemini/gemini-3.8-flash"}
TRIGGER = '%trigger webhook hook /hook "Got {{body.n}}" --port 0'
_SETUP = """
import base64, dataclasses, pathlib, pandas as pd
from google.antigravity import LocalAgentConfig, types
from google.antigravity.hooks import hooks, policy

def add(a: int, b: int) -> int:
    "Add two numbers."
    return a + b

def divide(n: int):
    return 1 / n

@dataclasses.dataclass
class Size:
    width: int

dot = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
pathlib.Path("dot.png").write_bytes(base64.b64decode(dot))
notes, rows = "A long note. " * 100, pd.DataFrame({"n": [1, 2, 3]})
guarded = LocalAgentConfig(tools=[add], policies=[policy.deny("add")])

@hooks.stop
async def go_on(stop):
    return types.StopHookResult(**({} if stop.continuation_count else {"decision": "CONTINUE", "reason": "More."}))

insistent = LocalAgentConfig(hooks=[go_on])
"""
CELLS = {
    "load": "%load_ext agsdk_notebook",
    "setup": _SETUP,
    "settings": "%agent tools add add divide\n%agent system Be brief.\n%agent budget 1m",
    "thoughts": "%%agent\nThink about {{notes}}",
    "tools": "%%agent\nUse the tools.",
    "approved": "%%agent\nRun code.",
    "attachment": "%%agent -a dot.png\nLook at this, and again at {{notes}}",
    "typed": "%%agent --schema Size\nHow wide?",
    "code": "%%agent --code\nWrite code.",
    "broken": "1 / 0",
    "fix": "%agent fix",
    "config": "%agent config guarded -c guarded",
    "denied": "%%agent -c guarded\nUse the tools.",
    "small": "import os\nget_ipython().run_line_magic('agent', f'use {os.environ[\"AGSDK_MODEL\"]} -c long "
    "--context-window 2000')",
    **{f"fact {n}": f"%%agent -c long\nFact {n}. " + "lorem ipsum " * 120 for n in range(8)},
    "rows": "%%agent --each rows -o labels\nRow {{row.n}}",
    "typed rows": "%%agent --each rows --schema Size -o sizes\nHow wide is {{row.n}}?",
    "last": "%%agent\nThanks.",
    "hook": "%agent config insistent -c insistent",
    "continued": "%%agent -c insistent\nStop early.",
    "gateway": f"%agent use anthropic/claude-sonnet-4-5 --base-url http://127.0.0.1:{PORT}/gateway -c gateway",
    "claude": "%%agent -c gateway\nHello.",
}


def make_reply(request):
    if "Summarise" in request.system_prompt:
        return f"A summary of {len(request.last_text)} characters."
    if request.messages[-1][0] == "tool":
        return MockReply(f"It gave {request.last_text[-20:]}", thoughts="That will do.")
    if request.last_text == "Use the tools.":
        return MockReply(
            "Calling.", "Both at once.", [("add", {"a": 1, "b": 2}), ("divide", {"n": 0}), ("invented", {})]
        )
    if request.last_text == "Run code.":
        return make_tool_call("run_python", code="made = 6 * 7\nmade")
    if request.last_text.startswith("How wide"):
        return '{"width": 3}'
    if "code block" in request.last_text:
        return "```python\n1 / 1\n```"
    return MockReply(f"re: {request.last_text[:20]}", thoughts="Hmm.")


def run_all(kernel, approve=False):
    """Run every cell, and return each cell's answer by its id."""
    answers = {}
    cells = [nbformat.v4.new_code_cell(code) | {"id": name} for name, code in CELLS.items()]
    # `%agent fix` finds the cell above it in the saved file.
    notebook_path = Path(kernel.evaluate("__import__('os').environ['JPY_SESSION_NAME']"))
    notebook_path.write_text(json.dumps(nbformat.v4.new_notebook() | {"cells": cells}))
    for name, code in CELLS.items():
        cell = kernel.submit(code, cell_id=name)
        if approve and name == "approved":
            kernel.submit_form("Approve")
        assert kernel.wait_for_completion(cell).is_ok or name == "broken", cell.reply["evalue"]
        if code.startswith(("%%agent", "%agent fix")) and "--each" not in code:
            answers[name] = cell.displays[0]["text/plain"].split("\n\n")[0]
    return answers | {"rows": kernel.evaluate("(labels.answer.tolist(), sizes.width.tolist(), made)")}


def resume_chats(kernel):
    """Resume both chats in a new kernel, and return their history and usage."""
    kernel.run("%load_ext agsdk_notebook\nspent = %agent usage --all")
    released = "drop(columns='cache_write_tokens', errors='ignore').to_json(date_format='iso', orient='records')"
    state = {"spent": json.loads(kernel.evaluate(f"spent.{released}"))}
    for name in ("main", "long"):
        output = kernel.run(
            f"%agent resume -c {name}\nhistory = %agent history --all\nusage = %agent usage"
        ).stream_text
        frames = kernel.evaluate(f"[f.{released} for f in (history, usage)]")
        state[name] = [output.splitlines()[0], *map(json.loads, frames)]
    return state


def continue_chats(kernel, provider):
    """Continue both resumed chats, and return the messages of their requests."""
    for name in ("main", "long"):
        kernel.run(f"%%agent -c {name}\nGo on.")
    return [request.body.get("contents") or request.body["messages"][1:] for request in provider.requests[-2:]]


def create_fixture(release, fixture):
    provider = MockProvider(PORT)
    expected = {}
    provider.default_reply = make_reply
    with tempfile.TemporaryDirectory() as temporary, contextlib.closing(provider):
        directory = Path(temporary)

        def start(name):
            environment = provider.environment | {"AGSDK_MODEL": MODELS[name], "PYTHONPATH": str(release)}
            return contextlib.closing(KernelDriver(directory, f"{name}.ipynb", **environment))

        for name in MODELS:
            with start(name) as kernel:
                expected[name] = {"answers": run_all(kernel, approve=True)}
                assert kernel.evaluate("__import__('agsdk_notebook').__file__").startswith(str(release))
                url = re.search(r"POST (\S+)", kernel.run(f"{TRIGGER}\n%trigger pause hook").text)[1]
                secret = kernel.evaluate("__import__('agsdk_notebook').session().triggers['hook'].source.secret")
                request = urllib.request.Request(url, b'{"n": 7}', {"X-Sandstorm-Trigger-Secret": secret})
                urllib.request.urlopen(request).close()
                expected[name]["secret"] = secret
        shutil.copytree(directory / ".agsdk/secrets", fixture / "secrets")
        with contextlib.closing(sqlite3.connect(directory / ".agsdk/store.db")) as store:
            store.execute("VACUUM INTO ?", [str(fixture / "store.db")])
        for name in MODELS:
            with start(name) as kernel:
                expected[name] |= {"resumed": resume_chats(kernel), "sent": continue_chats(kernel, provider)}
    (fixture / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    create_fixture(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
