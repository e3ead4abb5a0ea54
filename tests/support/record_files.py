"""Sessions that use a record file, in the author's directory and in a clone, and a sample notebook to run in them."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pydantic

from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.sessions import Session
from tests.support.cells import ask_in_cell, enter_cell

RECORD_FILE = Path("answers.jsonl")
CLONED_RECORD_FILE = "clone" / RECORD_FILE
#: The answers of `run_sample_notebook`. Their keys depend on its prompts, `REVIEWS`, `Label` and `price`.
FORMAT_1_FIXTURE = Path(__file__).parents[1] / "fixtures" / "record-1.jsonl"
REVIEWS = pd.DataFrame({"text": [f"private review {index}" for index in range(12)]})


class Label(pydantic.BaseModel):
    score: int


def price(item: str) -> int:
    return 5


class RecordingProject:
    """Opens sessions that each act as a new kernel whose first cell is `%agent record answers.jsonl`."""

    def __init__(self, provider, monkeypatch):
        self._root = Path.cwd()
        self._provider = provider
        self._monkeypatch = monkeypatch
        self._sessions = []
        provider.default_reply = lambda request: json.dumps({"score": len(provider.requests)})

    def open_session(self, subdirectory=".", notebook="work.ipynb", **variables):
        directory = self._root / subdirectory
        (directory / notebook).touch()
        workspace = Workspace(directory, directory / notebook)
        workspace.variables = {"sales": [1, 2], "price": price} | variables
        session = Session(workspace)
        self._sessions.append(session)
        session.record(directory / RECORD_FILE)
        return session

    def open_clone(self, **options):
        """Copy the record file to `clone/`, and open a session there with no model, API key or base URL."""
        for name in ("AGSDK_MODEL", *self._provider.environment):
            self._monkeypatch.delenv(name, raising=False)
        # A closed port, so that an unexpected request cannot reach a real provider.
        self._monkeypatch.setenv("https_proxy", "http://127.0.0.1:9")
        CLONED_RECORD_FILE.parent.mkdir(exist_ok=True)
        shutil.copy(RECORD_FILE, CLONED_RECORD_FILE)
        return self.open_session("clone", **options)

    async def aclose(self):
        for session in self._sessions:
            await session.close()


async def run_sample_notebook(session):
    """Run a prompt, a tool call, a schema, `each` and `over` in five cells. Return a dict of their results."""
    chat = session.current_chat
    chat.tools.add("price")
    text_turn = await ask_in_cell(chat, "a", "Private words on {{sales}}")
    tool_turn = await ask_in_cell(chat, "b", "Use the tool")
    schema_turn = await ask_in_cell(chat, "c", "Score it", schema=Label)
    with enter_cell("d"):
        labels = await chat.each(REVIEWS, "Label {{row.text}}", schema=Label)
    over_turn = await ask_in_cell(chat, "e", "Themes?", over=["private " * 2000 + str(index) for index in range(9)])
    return {
        "text": text_turn.text,
        "thoughts": text_turn.thoughts,
        "tool_turn_text": tool_turn.text,
        "schema_value": schema_turn.value,
        "labels": labels.to_dict(),
        "label_dtypes": str(labels.dtypes),
        "over_text": over_turn.text,
    }


def read_record_lines(path=RECORD_FILE):
    return [json.loads(line) for line in path.read_text().splitlines()]
