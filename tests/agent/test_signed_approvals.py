"""Signatures on stored approvals: a decision that another user stored does not run code."""

import itertools
import random
from pathlib import Path

import pytest

from agsdk_notebook.agent.cells import CURRENT_CELL, CellContext
from agsdk_notebook.agent.decisions import ApprovalAction, ApprovalDecision, choose_action
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.sessions import Session
from tests.support.documents import make_python_call
from tests.support.kernels import run_cli
from tests.support.provider import make_tool_call
from tests.support.users import switch_user


class ScriptedWorkspace(Workspace):
    """A workspace whose forms get scripted answers, and whose tools record their calls."""

    def __init__(self, directory, answers):
        super().__init__(directory, directory / "work.ipynb")
        self.answers = list(answers)
        self.forms = []
        self.executed_calls = []

        def run_python(code: str):
            self.executed_calls.append(code)

        def read_notebook():
            self.executed_calls.append("read")

        self.tools = {"run_python": run_python, "read_notebook": read_notebook}

    def get_prompter(self):
        async def submit_form(turn, question):
            self.forms.append(question)
            return self.answers.pop(0) if self.answers else None

        return submit_form


@pytest.fixture
def run_cell(tmp_path, provider, monkeypatch):
    """Return a function that runs one prompt as `user` in a new session, and returns its workspace."""

    async def run(user, *answers, allow=(), prompt="Say hello."):
        switch_user(monkeypatch, user)
        workspace = ScriptedWorkspace(tmp_path, answers)
        session = Session(workspace)
        session.current_chat.tools.allow(*allow)
        token = CURRENT_CELL.set(CellContext("cell-1", is_attended=True, source=f"%%agent\n{prompt}"))
        await session.current_chat.ask(prompt)
        CURRENT_CELL.reset(token)
        await session.close()
        return workspace

    return run


async def test_signed_approval_repeats_without_a_form(run_cell, provider):
    provider.enqueue(make_python_call("x = 1"), "Hello.")
    await run_cell("author", ["Approve"])
    workspace = await run_cell("author")
    assert workspace.forms == []
    assert workspace.executed_calls == ["x = 1"]


async def test_unsigned_approval_opens_its_form_once_and_makes_no_request(run_cell, provider):
    provider.enqueue(make_python_call("x = 1"), "Hello.")
    await run_cell("author", ["Approve"])
    workspace = await run_cell("reader", ["Approve"])
    assert [form.code for form in workspace.forms] == ["x = 1"]
    assert workspace.executed_calls == ["x = 1"]
    assert (await run_cell("reader")).forms == []
    assert len(provider.requests) == 2


async def test_unsigned_denial_applies_even_if_the_tool_is_allowed(run_cell, provider):
    provider.enqueue(make_python_call("x = 1"), "Hello.")
    await run_cell("author", ["Deny", "Not now"])
    workspace = await run_cell("reader", allow=["run_python"])
    assert workspace.forms == []
    assert workspace.executed_calls == []
    assert len(provider.requests) == 2


@pytest.mark.parametrize("allow", [[], ["run_python"]], ids=["tool_not_allowed", "tool_allowed"])
async def test_unsigned_edit_opens_a_prefilled_form(run_cell, provider, allow):
    provider.enqueue(make_python_call("x = 1"), "Hello.")
    await run_cell("author", ["Edit"], ["Run", "x = 2"])
    workspace = await run_cell("reader", ["Approve"], allow=allow)
    assert [form.code for form in workspace.forms] == ["x = 2"]
    assert workspace.executed_calls == ["x = 2"]
    assert len(provider.requests) == 2


async def test_decision_modified_in_the_store_opens_a_form_and_does_not_run(run_cell, provider):
    provider.enqueue(make_python_call("x = 1"), "Hello.")
    store = (await run_cell("author", ["Edit"], ["Run", "x = 2"])).store
    store.write("UPDATE marks SET data = replace(data, 'x = 2', 'x = 3')")
    store.close()
    workspace = await run_cell("author")
    assert [form.code for form in workspace.forms] == ["x = 3"]
    assert workspace.executed_calls == []


@pytest.mark.parametrize(("user", "expected_calls"), [("author", ["read"]), ("reader", [])], ids=["author", "reader"])
async def test_consent_to_read_is_valid_only_for_its_user(run_cell, provider, user, expected_calls):
    provider.enqueue(make_tool_call("read_notebook"), "Hello.", make_tool_call("read_notebook"), "Hello again.")
    await run_cell("author", ["Always for this notebook"])
    assert (await run_cell(user, prompt="Another question.")).executed_calls == expected_calls


async def test_code_runs_only_if_the_current_user_approved_it_in_a_random_sequence_of_users(run_cell, provider):
    rng = random.Random(20)
    provider.default_reply = lambda request: "Hello." if request.tool_results else make_python_call("proposed")
    approved_code_by_user = {"author": set(), "reader": set()}
    run_count = 0
    for index in range(40):
        user = rng.choice(list(approved_code_by_user))
        edited_code = f"edit {index}"
        answers = rng.choice([[], [["Approve"]], [["Edit"], ["Run", edited_code]]])
        workspace = await run_cell(user, *answers)
        if answers and workspace.forms:
            approved_code_by_user[user].add(edited_code if ["Edit"] in answers else workspace.forms[0].code)
        assert set(workspace.executed_calls) <= approved_code_by_user[user]
        run_count += len(workspace.executed_calls)
    assert run_count > 20


@pytest.mark.parametrize("edited_arguments", [None, {"code": "x"}], ids=["approval", "edit"])
def test_choose_action_never_repeats_an_unsigned_decision(edited_arguments):
    decision = ApprovalDecision(edited_arguments=edited_arguments, is_signed=False)
    for flags in itertools.product((False, True), repeat=4):
        conditions = dict(zip(("is_repeatable", "was_declined", "is_allowed", "is_covered"), flags, strict=True))
        action = choose_action(decision, **conditions)
        may_run = edited_arguments is None and (conditions["is_allowed"] or conditions["is_covered"])
        assert action is not ApprovalAction.REPEAT
        assert may_run or action in (ApprovalAction.ASK, ApprovalAction.DENY_AS_RECORDED)


def test_agsdk_run_prints_and_runs_approved_code_only_for_its_approver(saved_notebook, provider, monkeypatch):
    code = "open('marker', 'w').close()"
    provider.enqueue(make_python_call(code), "Hello.")
    saved_notebook.run("%load_ext agsdk_notebook")
    execution = saved_notebook.submit(saved_notebook.add_and_save("%%agent\nSay hello."))
    saved_notebook.kernel.submit_form("Approve")
    saved_notebook.kernel.wait_for_completion(execution)

    # Run as the user who approved the code.
    assert f"Running run_python:\n{code}\n" in run_cli("run", "work.ipynb", "--replay-only").stdout

    # Run as another user.
    Path("marker").unlink()
    switch_user(monkeypatch, "reader")
    result = run_cli("run", "work.ipynb", "--replay-only")
    assert result.returncode == 1
    assert not Path("marker").exists()
    assert "run_python was denied" in result.stdout


async def test_note_typed_with_approval_is_sent_and_replays(run_cell, provider):
    provider.enqueue(make_python_call("x = 1"), "Done.")

    first = await run_cell("author", ["Approve", "Then plot it"])
    second = await run_cell("author")

    assert first.executed_calls == second.executed_calls == ["x = 1"]
    assert len(provider.requests) == 2
    assert provider.requests[-1].tool_results[0].endswith("says: Then plot it")


async def test_note_typed_before_edit_is_sent_with_the_edited_call(run_cell, provider):
    provider.enqueue(make_python_call("x = 1"), "Done.")

    await run_cell("author", ["Edit", "It starts at 2"], ["Run", "x = 2"])

    (result,) = provider.requests[-1].tool_results
    assert "x = 2" in result
    assert result.endswith("says: It starts at 2")


async def test_approval_form_says_what_always_allows_and_for_how_long(run_cell, provider):
    provider.enqueue(make_python_call("x = 1"), "Done.")

    (form,) = (await run_cell("author", ["Always"])).forms

    assert "any `run_python` call without asking, until the kernel ends" in form.hint
