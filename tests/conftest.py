"""Fixtures, markers and isolation for all tests."""

import asyncio
import contextlib
import dataclasses
import gc
import os
import re
import shutil
import subprocess
from pathlib import Path

import hypothesis
import pytest
from jupyter_client.provisioning import local_provisioner

from agsdk_notebook.agent.workspace import Workspace, process_state
from agsdk_notebook.sessions import Session
from tests.support.batches import MockBatchProvider
from tests.support.documents import SavedNotebook
from tests.support.kernel_forks import ForkServers
from tests.support.kernels import KernelDriver
from tests.support.lab import LabDriver
from tests.support.provider import MODELS_BY_PROTOCOL, MockProvider, make_echo_reply
from tests.support.retry_limits import SHORT_RETRY_LIMITS
from tests.support.startup import sitecustomize
from tests.support.trigger_timing import SHORT_TIMING

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Hundreds of kernels would each compile the package.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")])
)
_SETTING_VARIABLE = re.compile(r"AGSDK_|JPY_|SLACK_|GOOGLE_|GEMINI_|OPENAI_|OPENROUTER_|ANTHROPIC_|AZURE_|OLLAMA_")
_TMPFS_DIRECTORY = Path("/dev/shm")
_MIN_TMPFS_BYTES = 4 * 2**30

_LAB_KEY = pytest.StashKey()
_NEXT_ITEM_KEY = pytest.StashKey()
_HAS_FAILED_KEY = pytest.StashKey()
_MARKER_BY_FIXTURE = {"start_kernel": "kernel", "lab_and_provider": "browser"}
#: A pattern for a command line, and the markers that allow a test to run it.
_MARKERS_BY_COMMAND = {
    r"-m ipykernel_launcher|agsdk (run|serve) .*\.ipynb": ("kernel", "browser"),
    r"-m jupyterlab": ("browser",),
}


def pytest_configure():
    """Put `tmp_path` on a tmpfs if a large one exists, because most tests create a store and wait for its fsyncs."""
    if _TMPFS_DIRECTORY.is_dir() and shutil.disk_usage(_TMPFS_DIRECTORY).free > _MIN_TMPFS_BYTES:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", str(_TMPFS_DIRECTORY))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Derive markers from fixtures, before `-m` and xdist read them."""
    for item in items:
        for fixture_name, marker in _MARKER_BY_FIXTURE.items():
            if fixture_name in item.fixturenames:
                item.add_marker(marker)
        if "lab_and_provider" in item.fixturenames:  # These tests share one server and browser.
            item.add_marker(pytest.mark.xdist_group("browser"))
        if item.get_closest_marker("model"):
            item.add_marker(pytest.mark.timeout(900))  # The first test downloads the weights.
            item.add_marker(pytest.mark.xdist_group("local model"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    item.stash[_NEXT_ITEM_KEY] = nextitem


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise traverse the modules of all tests and their dependencies.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        item.stash[_HAS_FAILED_KEY] = True
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"Nothing may be skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Hide the developer's API keys, settings and working directory from the test."""
    for name in filter(_SETTING_VARIABLE.match, list(os.environ)):
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / ".jupyter-data"))
    monkeypatch.setattr(process_state, "in_memory_keys", {})
    monkeypatch.setattr(process_state, "retry_limits", SHORT_RETRY_LIMITS)


@pytest.fixture(autouse=True)
def enforce_markers(request, tmp_path_factory, monkeypatch):
    """Fail a test that starts a kernel, JupyterLab or the local model without the corresponding marker."""
    test_markers = {marker.name for marker in request.node.iter_markers()}
    start_process = subprocess.Popen.__init__

    def start_process_if_marked(process, args, *other_arguments, **options):
        command = " ".join(map(str, args)) if isinstance(args, list | tuple) else str(args)
        for pattern, markers in _MARKERS_BY_COMMAND.items():
            if re.search(pattern, command) and test_markers.isdisjoint(markers):
                pytest.fail(f"This test runs `{command}`. Add @pytest.mark.{markers[0]} to it.")
        start_process(process, args, *other_arguments, **options)

    monkeypatch.setattr(subprocess.Popen, "__init__", start_process_if_marked)
    if "model" not in test_markers:
        # Kernels inherit this too. The weights cannot be cached below a file, and the error quotes its name.
        blocking_file = tmp_path_factory.getbasetemp() / "add @pytest.mark.model to this test"
        blocking_file.touch()
        monkeypatch.setenv("HF_ASSETS_CACHE", str(blocking_file))


@pytest.fixture(scope="session")
def fork_servers():
    with contextlib.closing(ForkServers()) as servers:
        yield servers


@pytest.fixture(autouse=True)
def fork_kernels(request, monkeypatch):
    """Fork the kernels of a test with the `kernel` marker, unless it has the `fresh_interpreter` marker."""
    if request.node.get_closest_marker("kernel") and not request.node.get_closest_marker("fresh_interpreter"):
        monkeypatch.setattr(local_provisioner, "launch_kernel", request.getfixturevalue("fork_servers").launch_kernel)


@pytest.fixture
async def advance_loop_clock(monkeypatch):
    """Return a coroutine function that advances the event loop's clock by `seconds` and runs the due timers."""
    loop = asyncio.get_running_loop()
    get_real_time = loop.time
    offset_seconds = 0
    monkeypatch.setattr(loop, "time", lambda: get_real_time() + offset_seconds)

    async def advance(seconds):
        nonlocal offset_seconds
        deadline = loop.create_future()
        loop.call_later(seconds, deadline.set_result, None)
        offset_seconds += seconds
        await deadline

    return advance


@pytest.fixture
def timing_overrides():
    """Return the `TriggerTiming` fields that differ from SHORT_TIMING. Override or parametrize this fixture."""
    return {}


@pytest.fixture
def provider(monkeypatch):
    server = MockBatchProvider()
    for name, value in (server.environment | {"AGSDK_MODEL": MODELS_BY_PROTOCOL["openai"]}).items():
        monkeypatch.setenv(name, value)
    yield server
    server.close()
    assert server.validation_errors == []


@pytest.fixture(params=MODELS_BY_PROTOCOL)
def protocol(request, provider, monkeypatch):
    monkeypatch.setenv("AGSDK_MODEL", MODELS_BY_PROTOCOL[request.param])
    return request.param


@pytest.fixture
async def open_session(tmp_path, provider, timing_overrides):
    """Return a function that opens a session on the notebook, as a new kernel would, without IPython."""
    sessions = []

    def start(notebook="work.ipynb", **variables):
        workspace = Workspace(tmp_path, tmp_path / notebook)
        workspace.variables = variables
        sessions.append(Session(workspace, trigger_timing=dataclasses.replace(SHORT_TIMING, **timing_overrides)))
        return sessions[-1]

    yield start
    for session in sessions:
        await session.close()


@pytest.fixture
def session(open_session):
    return open_session()


@pytest.fixture
def chat(session):
    return session.current_chat


@pytest.fixture
def start_kernel(tmp_path):
    kernels = []

    def start(**options):
        kernels.append(KernelDriver(tmp_path, **options))
        kernels[-1].run("%load_ext agsdk_notebook")
        return kernels[-1]

    yield start
    for kernel in kernels:
        kernel.close(now=True)


@pytest.fixture
def kernel(provider, start_kernel):
    return start_kernel()


@pytest.fixture
def saved_notebook(provider, start_kernel, tmp_path):
    return SavedNotebook(start_kernel, tmp_path / "work.ipynb")


@pytest.fixture
def lab_and_provider(request, tmp_path_factory, fork_servers):
    """Return JupyterLab and its provider, which consecutive browser tests share."""
    stash = request.config.stash
    if _LAB_KEY not in stash:
        mock_provider = MockProvider()
        environment = mock_provider.environment | {"AGSDK_MODEL": MODELS_BY_PROTOCOL["openai"]}
        stash[_LAB_KEY] = (
            LabDriver(tmp_path_factory.mktemp("lab"), environment, fork_servers=fork_servers, fast_load=True),
            mock_provider,
        )
    lab, mock_provider = stash[_LAB_KEY]
    yield lab, mock_provider
    # Playwright occupies this thread's event loop, so it must stop before any other test.
    next_item = request.node.stash[_NEXT_ITEM_KEY]
    if request.node.stash.get(_HAS_FAILED_KEY, False) or not (
        next_item and "lab_and_provider" in next_item.fixturenames
    ):
        del stash[_LAB_KEY]
        lab.close()
        mock_provider.close()
    validation_errors = mock_provider.validation_errors.copy()
    mock_provider.validation_errors.clear()
    assert validation_errors == []


@pytest.fixture
def lab_provider(lab_and_provider):
    """Return the provider that `lab` uses, with no requests or queued replies."""
    lab_and_provider[1].requests.clear()
    lab_and_provider[1].reply_queue.clear()
    lab_and_provider[1].default_reply = make_echo_reply
    return lab_and_provider[1]


@pytest.fixture
def lab(lab_and_provider):
    yield lab_and_provider[0]
    lab_and_provider[0].close_notebook()
    shutil.rmtree(lab_and_provider[0].directory / ".agsdk", ignore_errors=True)
    # A cycle of JupyterLab signals can break the notebook model with no visible error.
    errors = lab_and_provider[0].console_errors
    lab_and_provider[0].console_errors = []
    assert [error for error in errors if "Maximum call stack" in error] == []
