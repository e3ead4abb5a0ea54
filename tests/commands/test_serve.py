"""`agsdk serve`, with a trigger file or a notebook."""

import json
import re
import signal
import subprocess
import threading
from pathlib import Path

import nbformat
import psutil
import pytest

from tests.support.kernels import AGSDK_EXECUTABLE, is_alive, run_cli
from tests.support.provider import MockReply
from tests.support.trigger_events import SECRET_HEADERS, WEBHOOK_SECRET, post_json
from tests.support.waiting import wait_until

LOG_PATH = Path("serve.log")
TRIGGER_ENTRIES = [
    {"name": "yearly", "type": "cron", "schedule": "0 0 1 1 *", "prompt": "Report"},
    {"name": "issue", "type": "webhook", "path": "/issue", "secret": "${HOOK_SECRET}", "prompt": "Triage {{body.n}}"},
]
CALLBACK_CODE = "def save_reply(turn):\n    with open('replies', 'a') as file: print(turn, file=file)"


def write_notebook(path, *sources):
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources]), path)


@pytest.fixture
def start_server(monkeypatch):
    """Return a function that starts `agsdk serve`, and returns its process and its webhook's URL."""
    monkeypatch.setenv("HOOK_SECRET", WEBHOOK_SECRET)
    processes = []

    def start(*arguments):
        with LOG_PATH.open("w") as log_file:
            process = subprocess.Popen([AGSDK_EXECUTABLE, "serve", *arguments], stdout=log_file, stderr=log_file)
        processes.append(process)
        wait_until(lambda: "Serving" in LOG_PATH.read_text() or process.poll() is not None)
        assert process.poll() is None, LOG_PATH.read_text()
        return process, re.search(r"POST (\S+)", LOG_PATH.read_text())[1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("arguments", "stop_signal", "expected_kernel_count"),
    [
        pytest.param(
            ["sandstorm.json", "--port", "0", "--on-reply", "handlers:save_reply"], signal.SIGINT, 0, id="file"
        ),
        pytest.param(["served.ipynb"], signal.SIGTERM, 1, id="notebook", marks=pytest.mark.kernel),
    ],
)
@pytest.mark.slow
def test_serve_exits_cleanly_on_signal_and_runs_queued_events_after_restart(
    provider, start_server, arguments, stop_signal, expected_kernel_count
):
    Path("handlers.py").write_text(CALLBACK_CODE)
    Path("sandstorm.json").write_text(json.dumps({"triggers": TRIGGER_ENTRIES}))
    write_notebook(
        "served.ipynb",
        "%load_ext agsdk_notebook\nfrom handlers import save_reply",
        '%trigger webhook issue /issue "Triage {{body.n}}" --secret-env HOOK_SECRET --port 0 --on-reply save_reply',
    )

    # The signal arrives while one event is running and another is queued.
    provider.enqueue(MockReply(["incomplete", threading.Event()]))
    process, url = start_server(*arguments, "-m", "openai/chosen")
    assert post_json(url, {"n": 1}, SECRET_HEADERS) == 202
    assert post_json(url, {"n": 2}, SECRET_HEADERS) == 202
    wait_until(lambda: provider.requests)
    assert provider.requests[0].body["model"] == "chosen"
    child_processes = psutil.Process(process.pid).children(recursive=True)
    assert len(child_processes) == expected_kernel_count
    process.send_signal(stop_signal)
    assert process.wait(60) == 0
    assert not any(map(is_alive, child_processes))
    assert "Traceback" not in LOG_PATH.read_text()

    # The next server runs both events and logs them.
    start_server(*arguments, "-m", "openai/chosen")
    wait_until(lambda: Path("replies").exists() and Path("replies").read_text() == "re: Triage 1\nre: Triage 2\n")
    assert re.search(r"issue #2 done in .* s: re: Triage 2", LOG_PATH.read_text())
    assert WEBHOOK_SECRET not in LOG_PATH.read_text()


@pytest.mark.kernel
@pytest.mark.usefixtures("provider")
def test_serve_exits_with_error_that_identifies_failing_cell():
    write_notebook("bad.ipynb", "1 / 0")
    result = run_cli("serve", "bad.ipynb")
    assert result.returncode == 1
    assert "bad.ipynb, cell 1: ZeroDivisionError" in result.stderr
