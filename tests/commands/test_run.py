"""`agsdk run` and `run_notebook`, in the author's directory and in a clone."""

import asyncio
import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import nbformat
import pytest

from agsdk_notebook import AgentError, InputError, run_notebook
from tests.support.cli import run_in_clone
from tests.support.documents import make_python_call
from tests.support.kernels import AGSDK_EXECUTABLE, run_cli
from tests.support.provider import MockError, MockReply, make_tool_call
from tests.support.waiting import wait_until, wait_until_async

SETUP_CODE = "%load_ext agsdk_notebook\n%agent record answers.jsonl"


def write_notebook(*cells):
    """Write `work.ipynb`. A string in `cells` is the source of a code cell."""
    nodes = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    nbformat.write(nbformat.v4.new_notebook(cells=nodes), "work.ipynb")


def ask_and_submit_form(notebook, prompt, button_label):
    cell = notebook.add_cell(f"%%agent\n{prompt}")
    notebook.save()
    execution = notebook.submit(cell)
    notebook.kernel.submit_form(button_label)
    notebook.kernel.wait_for_completion(execution)


def test_approved_call_runs_for_author_and_requires_allow_in_clone(saved_notebook, provider):
    provider.enqueue(make_python_call("total = 6 * 7"), "It is set.")
    saved_notebook.run(SETUP_CODE)
    ask_and_submit_form(saved_notebook, "Set the total", "Approve")
    saved_notebook.run("print('total', total)")
    saved_notebook.save()
    notebook_content = Path("work.ipynb").read_bytes()
    record_content = Path("answers.jsonl").read_bytes()

    # The call runs with the stored approval, or in a clone with --allow.
    for result in (run_cli("run", "work.ipynb"), run_in_clone("--allow", "run_python")):
        assert result.returncode == 0, result.stderr
        assert "> Set the total\n\nRunning run_python:\ntotal = 6 * 7\n\nIt is set." in result.stdout
        assert "total 42" in result.stdout
    assert Path("work.ipynb").read_bytes() == notebook_content
    assert Path("clone/answers.jsonl").read_bytes() == record_content

    # Without --allow, the clone denies the call and misses the cache.
    result = run_in_clone()
    assert result.returncode == 1
    assert "agsdk run --allow run_python" in result.stdout
    assert "work.ipynb, cell 2: NotRecordedError" in result.stderr
    assert "no user is available to approve `run_python`" in result.stderr
    assert len(provider.requests) == 2


def test_denied_call_does_not_run_in_clone_despite_allow(saved_notebook, provider):
    provider.enqueue(make_python_call("open('side_effect', 'w')"), "As you wish.")
    saved_notebook.run(SETUP_CODE)
    ask_and_submit_form(saved_notebook, "Tidy up", "Deny")
    saved_notebook.save()
    result = run_in_clone("--allow", "run_python")
    assert result.returncode == 0, result.stderr
    assert not Path("clone/side_effect").exists()
    assert "As you wish." in result.stdout


def test_turn_with_rejected_edit_replays_in_clone(saved_notebook, provider):
    provider.enqueue(
        make_tool_call("read_notebook"), make_tool_call("edit_cell", cell=2, new_source="total = 2"), "As you wish."
    )
    saved_notebook.run(f"{SETUP_CODE}\n%agent allow read_notebook")
    saved_notebook.run("total = 1")
    ask_and_submit_form(saved_notebook, "Fix it", "Reject")
    result = run_in_clone()
    assert "As you wish." in result.stdout, result.stderr


@pytest.mark.kernel
def test_read_only_clone_replays_without_creating_files(provider):
    write_notebook(SETUP_CODE, "%%agent\nQ")
    assert run_cli("run", "work.ipynb").returncode == 0
    result = run_in_clone(read_only=True)
    assert "re: Q" in result.stdout, result.stderr
    assert sorted(path.name for path in Path("clone").iterdir()) == ["answers.jsonl", "work.ipynb"]


def test_footer_warns_author_of_turns_that_will_not_replay_in_clone(saved_notebook, provider):
    provider.enqueue(make_python_call("total = 1"), "Set.", MockReply("Half", finish_reason="drop"))
    kernel = saved_notebook.kernel
    saved_notebook.run(SETUP_CODE)

    # A call that is denied with a note.
    execution = saved_notebook.submit(saved_notebook.add_cell("%%agent\nSet the total"))
    kernel.fill("Private note", value="")
    kernel.submit_form("Deny")
    assert "does not store your edits or notes" in kernel.wait_for_completion(execution).text

    # A turn that follows an unfinished turn.
    saved_notebook.try_run("%%agent\nFails")
    assert "its context has an unfinished turn" in saved_notebook.run("%%agent\nNext").text
    assert "Private note" not in Path("answers.jsonl").read_text()


@pytest.mark.kernel
def test_sigint_exits_130_without_traceback_and_saves_partial_outputs(provider):
    provider.enqueue(MockReply(["Half", threading.Event()]))
    write_notebook(SETUP_CODE, "%%agent\nQ", "open('after', 'w')")
    command = [AGSDK_EXECUTABLE, "run", "work.ipynb", "-o", "out.ipynb"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: provider.requests and provider.requests[0].delta_timestamps)
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate()
    assert "Traceback" not in stderr
    assert process.returncode == 130
    assert not Path("after").exists()
    assert nbformat.read("out.ipynb", 4).cells[1].outputs[-1].ename == "StoppedError"


@pytest.mark.kernel
@pytest.mark.compatibility
def test_output_notebook_has_outputs_that_jupyter_would_save(provider):
    provider.enqueue(MockReply("Late answer.", delay_seconds=0.5))
    write_notebook(
        SETUP_CODE,
        "from IPython.display import *\nprint(0)\nclear_output(wait=True)\nhandle = display('old', display_id=True)",
        nbformat.v4.new_markdown_cell("Note"),
        nbformat.v4.new_code_cell("1 / 0", metadata={"tags": ["raises-exception"]}),
        "%%agent --background\nQ",
        "handle.update('new'); 7",
    )

    result = run_cli("run", "work.ipynb", "-o", "out.ipynb")

    assert result.returncode == 0, result.stderr
    assert "Late answer." in result.stdout
    assert "1 / 0" in result.stderr
    notebook = nbformat.read("out.ipynb", 4)
    nbformat.validate(notebook)
    assert [cell.id for cell in notebook.cells] == [cell.id for cell in nbformat.read("work.ipynb", 4).cells]
    assert [cell.get("execution_count") for cell in notebook.cells] == [1, 2, None, 3, 4, 5]
    assert [output.data["text/plain"] for output in notebook.cells[1].outputs] == ["'new'"]
    assert notebook.cells[3].outputs[0].ename == "ZeroDivisionError"
    assert "Late answer." in notebook.cells[4].outputs[0].data["text/markdown"]
    assert "Late answer." in Path("answers.jsonl").read_text()


@pytest.mark.kernel
@pytest.mark.compatibility
async def test_burst_of_outputs_is_saved_whole_when_reader_is_blocked():
    write_notebook(
        """import os, time
open("started", "w").close()
while not os.path.exists("blocked"):
    time.sleep(0.01)
for index in range(3000):
    display({"text/html": f"{index:<1000}"}, raw=True)
get_ipython().kernel.iopub_thread.schedule(lambda: open("sent", "w").close())
while not os.path.exists("resumed"):
    time.sleep(0.01)"""
    )
    task = asyncio.create_task(run_notebook("work.ipynb", "out.ipynb"))
    await wait_until_async(Path("started").exists)
    Path("blocked").touch()
    wait_until(Path("sent").exists)  # Blocks the event loop, and so the reader.
    Path("resumed").touch()
    await task

    (cell,) = json.loads(Path("out.ipynb").read_text())["cells"]
    assert [int(output["data"]["text/html"][0]) for output in cell["outputs"]] == list(range(3000))


@pytest.mark.kernel
def test_run_succeeds_when_tmpdir_exceeds_socket_path_limit(tmp_path):
    temporary_directory = tmp_path / ("x" * 110)
    temporary_directory.mkdir()
    write_notebook("print(6 * 7)")
    result = run_cli("run", "work.ipynb", env=os.environ | {"TMPDIR": str(temporary_directory)})
    assert result.stdout == "42\n"


@pytest.mark.kernel
async def test_cell_error_stops_run_and_does_not_overwrite_input_notebook(provider):
    write_notebook("print('first')", "1 / 0", "open('after', 'w')")
    content = Path("work.ipynb").read_bytes()
    with pytest.raises(AgentError, match=r"work\.ipynb, cell 2: ZeroDivisionError"):
        await run_notebook("work.ipynb", "work.ipynb")
    assert Path("work.ipynb").read_bytes() == content
    assert not Path("after").exists()


@pytest.mark.kernel
async def test_cell_error_stops_run_and_saves_partial_outputs_to_separate_file(provider):
    write_notebook("print('first')", "1 / 0", "open('after', 'w')")
    content = Path("work.ipynb").read_bytes()
    with pytest.raises(AgentError, match=r"work\.ipynb, cell 2: ZeroDivisionError"):
        await run_notebook("work.ipynb", "out.ipynb")
    assert [len(cell.outputs) for cell in nbformat.read("out.ipynb", 4).cells] == [1, 1, 0]
    assert Path("work.ipynb").read_bytes() == content
    assert not Path("after").exists()


async def test_output_path_in_missing_directory_raises_before_kernel_starts(provider):
    write_notebook("1")
    with pytest.raises(InputError, match=r"must be an \.ipynb path in a writable directory"):
        await run_notebook("work.ipynb", "missing/out.ipynb")


@pytest.mark.parametrize(
    ("cells", "allow", "expected_message"),
    [
        pytest.param(["import os; os._exit(1)"], [], "died. It was running cell 1", id="kernel exit"),
        pytest.param(["1"], ["run_pyhton"], "Did you mean 'run_python'", id="unknown tool"),
        pytest.param([SETUP_CODE, "%%agent --background\nQ"], [], "A background turn failed", id="background turn"),
    ],
)
@pytest.mark.kernel
async def test_failure_other_than_cell_error_raises_error_that_names_cause(provider, cells, allow, expected_message):
    provider.enqueue(MockError(401))
    write_notebook(*cells)
    with pytest.raises(AgentError, match=expected_message):
        await run_notebook("work.ipynb", allow=allow)
