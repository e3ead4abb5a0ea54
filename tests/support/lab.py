"""A driver for JupyterLab and Notebook 7 in headless Chromium."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import urllib.request
import uuid
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.provider import MODELS_BY_PROTOCOL
from tests.support.waiting import wait_until

#: In order of preference. The headless shell renders no browser interface, so it uses less CPU.
_CHROMIUM_COMMANDS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
CHROMIUM_EXECUTABLE = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, _CHROMIUM_COMMANDS)), None)
BROWSER_TEST_MARKS = [
    pytest.mark.skipif(
        CHROMIUM_EXECUTABLE is None, reason="Chromium is not installed, so the browser tests did not run"
    ),
]
#: Runs a test in JupyterLab and in Notebook 7.
parametrize_frontend = pytest.mark.parametrize("frontend", ["lab", "notebook"])

_SETTINGS_BY_PLUGIN = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}
#: At each page load, the first makes the server import every exporter, and the second runs an animation.
_SLOW_PLUGINS = ["@jupyterlab/notebook-extension:export", "@jupyterlab/apputils-extension:splash"]
#: Viewers, sidebars and editors that no test opens. Each page load would activate them.
_UNUSED_EXTENSIONS = (
    "audio celltags console csvviewer debugger documentsearch extensionmanager fileeditor help htmlviewer hub "
    "imageviewer inspector launcher lsp markdownviewer metadataform pdf pluginmanager running settingeditor "
    "terminal theme-dark-high-contrast video workspaces"
)
_UNUSED_NOTEBOOK_PLUGINS = "active-cell-tool code-console language-server metadata-editor search tools"
_UNUSED_PLUGINS = [
    *(f"@jupyterlab/{name}-extension" for name in _UNUSED_EXTENSIONS.split()),
    *(f"@jupyterlab/notebook-extension:{name}" for name in _UNUSED_NOTEBOOK_PLUGINS.split()),
    "@jupyterlab/notebook-extension:update-raw-mimetype",
    "@jupyterlab/apputils-extension:announcements",
    "@jupyter-notebook/lab-extension",
]
#: A page lives for seconds, so optimizing compilers and frequent garbage collections cost more than they save.
_FAST_LOAD_ARGUMENTS = ["--js-flags=--no-maglev --no-turbofan --min-semi-space-size=64 --single-threaded-gc"]
_CELLS_EXPRESSION = "jupyterapp.shell.currentWidget.model.sharedModel.cells"
_TIMEOUT_MILLISECONDS = 60_000
_VIEWPORT = {"width": 1100, "height": 1300}

expect.set_options(timeout=_TIMEOUT_MILLISECONDS)


def _write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def _create_workspace_route():
    return f"lab/workspaces/{uuid.uuid4().hex[:8]}/tree"


class LabDriver:
    """Runs a Jupyter server in `directory`, and controls its notebooks through the browser tab `page`.

    Args:
        directory: The server's root directory, which also holds its settings.
        environment: Additional environment variables for the server and its kernels.
        disabled_plugins: The names of the frontend extensions and plugins to disable.
        browser: Another driver's browser context to share. By default, Chromium is launched.
        fork_servers: The `ForkServers` that start the kernels. By default, each starts a new interpreter.
        fast_load: If True, disable the plugins that no test uses, and tune V8 for page loads. Not for benchmarks.
    """

    def __init__(
        self, directory, environment, disabled_plugins=(), browser=None, fork_servers=None, *, fast_load=False
    ):
        disabled_plugins = [*disabled_plugins, *(_UNUSED_PLUGINS if fast_load else ())]
        self.fork_servers = fork_servers
        self.directory = directory
        self.token = secrets.token_hex(8)
        # Outside `directory`, because the path of a Unix socket is limited to about 100 bytes.
        self._runtime_directory = tempfile.mkdtemp()
        self.server = self._start_server(self._write_config(disabled_plugins) | environment)
        wait_until(self._is_server_ready)
        self._playwright = None if browser else sync_playwright().start()
        # All pages share one temporary profile, so the frontend is fetched and compiled only once.
        self.browser = browser or self._playwright.chromium.launch_persistent_context(
            "",
            executable_path=CHROMIUM_EXECUTABLE,
            args=["--disable-gpu", *(_FAST_LOAD_ARGUMENTS if fast_load else ())],
        )
        self.page = None
        #: A JupyterLab tab that successive notebooks share, because a page load takes longer than most tests.
        self._shared_page = None
        #: The console errors of all pages. JupyterLab catches an exception in a signal's listener and only logs it.
        self.console_errors = []

    def _write_config(self, disabled_plugins):
        """Write the frontend's settings, and return the environment variables that isolate Jupyter's directories."""
        settings_directory = self.directory / ".settings"
        config_directory = self.directory / ".jupyter-config"
        for plugin, settings in _SETTINGS_BY_PLUGIN.items():
            _write_json(settings_directory / f"{plugin}.jupyterlab-settings", settings)
        disabled_extensions = dict.fromkeys([*_SLOW_PLUGINS, *disabled_plugins], True)
        page_config = {"disabledExtensions": disabled_extensions, "buildCheck": False}
        _write_json(config_directory / "labconfig" / "page_config.json", page_config)
        if self.fork_servers:
            self.fork_servers.write_jupyter_config(config_directory)
        return {
            "JUPYTER_CONFIG_DIR": str(config_directory),
            "JUPYTER_DATA_DIR": str(self.directory / ".jupyter-data"),
            "JUPYTER_RUNTIME_DIR": self._runtime_directory,
            "JUPYTERLAB_SETTINGS_DIR": str(settings_directory),
            "JUPYTERLAB_WORKSPACES_DIR": str(self.directory / ".workspaces"),
            "IPYTHONDIR": str(self.directory / ".ipython"),
        }

    def _start_server(self, environment):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        options = [
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            f"--port={port}",
            "--log-level=ERROR",
            f"--IdentityProvider.token={self.token}",
            "--expose-app-in-browser",
            "--LabApp.extension_manager=readonly",
            "--JupyterNotebookApp.expose_app_in_browser=True",
            "--KernelManager.transport=ipc",
        ]
        return subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options], cwd=self.directory, env=os.environ | environment
        )

    def call_api(self, path, method="GET"):
        request = urllib.request.Request(
            f"{self.url}/api/{path}", method=method, headers={"Authorization": f"token {self.token}"}
        )
        with urllib.request.urlopen(request) as response:
            return json.loads(response.read() or "null")

    def _is_server_ready(self):
        """Set `url` from the server's info file, and return whether the server responds."""
        try:
            # The server chooses another port if the requested one has been taken in the meantime.
            server_info = json.loads(Path(self._runtime_directory, f"jpserver-{self.server.pid}.json").read_text())
            self.url = f"http://127.0.0.1:{server_info['port']}"
            return bool(self.call_api("status"))
        except (OSError, ValueError):
            return False

    def create_notebook(self, *cells, frontend="lab", name=None, new_tab=False, **viewport):
        """Write and open a notebook. Cell 0 is `%load_ext`, and each string in `cells` becomes a code cell.

        Pass `new_tab` if the test needs a page that has loaded no widget script, or changes the page for good.
        """
        self.notebook_path = self.directory / (name or f"{uuid.uuid4().hex[:8]}.ipynb")
        cells = [
            nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell
            for cell in ("%load_ext agsdk_notebook", *cells)
        ]
        metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), self.notebook_path)
        if frontend != "lab" or new_tab or viewport or self.page:
            self.open_notebook(frontend, **viewport)
        elif self._shared_page:
            self.page = self._shared_page
            self.request_urls, self.sent_frames = self._shared_page_logs
            self.request_urls.clear()
            self.sent_frames.clear()
            self.execute_command("docmanager:open", wait=True, path=self.notebook_path.name)
            self.wait_for_idle_kernel()
        else:
            self.open_notebook()
            self._shared_page = self.page
            self._shared_page_logs = (self.request_urls, self.sent_frames)

    def open_notebook(self, frontend="lab", width=_VIEWPORT["width"], height=_VIEWPORT["height"]):
        """Open the notebook in a new tab, which becomes `page`, and wait until its kernel is idle."""
        self.page = self.browser.new_page()
        self.page.set_viewport_size({"width": width, "height": height})
        # The listeners use the local names, so an older tab does not append to a newer tab's lists.
        self.request_urls = urls = []
        self.sent_frames = frames = []
        self.page.on("dialog", lambda dialog: dialog.accept())
        self.page.on("request", lambda request: urls.append(request.url))
        self.page.on("console", lambda message: message.type == "error" and self.console_errors.append(message.text))
        self.page.on("websocket", lambda websocket: websocket.on("framesent", lambda frame: frames.append(str(frame))))
        route = _create_workspace_route() if frontend == "lab" else "notebooks"
        self.page.goto(f"{self.url}/{route}/{self.notebook_path.name}?token={self.token}")
        self.wait_for_idle_kernel()

    def open_background_tab(self):
        """Open the notebook in another tab and return that tab. `page` is unchanged."""
        current_page = self.page
        self.open_notebook()
        new_page = self.page
        self.page = current_page
        return new_page

    def wait_for_idle_kernel(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(
            f"{kernel}?.status === 'idle' && {kernel}.connectionStatus === 'connected'", timeout=_TIMEOUT_MILLISECONDS
        )

    def wait_for_sent_frame(self, text):
        """Wait until the most recently opened tab has sent a WebSocket frame that contains `text`."""
        # Playwright dispatches events only during one of its own calls.
        wait_until(lambda: self.page.wait_for_timeout(10) or any(text in frame for frame in self.sent_frames))

    def wait_for_announcement(self):
        """Wait until the most recently opened tab has loaded the frontend script, which `%load_ext` does not await."""
        self.wait_for_sent_frame('"announce"')

    def wait_for_kernel_round_trip(self):
        """Wait until the kernel has received every message that the page has sent on the shell channel."""
        kernel = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"
        self.page.evaluate(f"async () => {{ await {kernel}.requestKernelInfo() }}")

    def execute_command(self, name, wait=False, **arguments):
        call = "jupyterapp.commands.execute(name, args)"
        statement = f"await {call}" if wait else call
        self.page.evaluate(f"async ([name, args]) => {{ {statement} }}", [name, arguments])

    def run_all(self, wait=False):
        self.page.evaluate("() => { window.runAllPromise = jupyterapp.commands.execute('notebook:run-all-cells') }")
        if wait:
            self.wait_for_run_all()

    def wait_for_run_all(self):
        """Wait for the Run All command, which scrolls and moves the focus some time after the last cell ends."""
        self.page.evaluate("async () => { await window.runAllPromise }")

    def select_cell(self, index):
        self.page.evaluate("index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)

    def execute_cell_command(self, index, command, wait=True):
        self.select_cell(index)
        self.execute_command(f"notebook:{command}", wait)

    def set_cell_source(self, index, source):
        self.page.evaluate(f"([index, source]) => {_CELLS_EXPRESSION}[index].setSource(source)", [index, source])

    @property
    def cell_sources(self):
        return self.page.evaluate(f"{_CELLS_EXPRESSION}.map(cell => cell.getSource())")

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def reload(self):
        """Reload the page and wait for the notebook, but not for the kernel, which may be busy."""
        if self.page is self._shared_page:  # Its saved workspace may still list an earlier notebook.
            self.page.evaluate(
                "route => history.replaceState(null, '', route + jupyterapp.shell.currentWidget.context.path)",
                f"/{_create_workspace_route()}/",
            )
        self.page.reload()
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.context?.isReady", timeout=_TIMEOUT_MILLISECONDS
        )

    def restart_kernel(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        self.wait_for_idle_kernel()

    def get_output_area(self, index, page=None):
        """Return the output area of code cell `index` in the tab `page`. Markdown cells are not counted."""
        return (page or self.page).locator(".jp-CodeCell").nth(index).locator(".jp-Cell-outputArea")

    def save(self):
        """Save the notebook, and return the contents of its file."""
        self.execute_command("docmanager:save", wait=True)
        return nbformat.read(self.notebook_path, 4)

    def close_notebook(self):
        """Close the notebook in every tab, and shut down all kernels."""
        self.page = None
        for page in self.browser.pages:
            if page is not self._shared_page and page.url.startswith(self.url):
                page.close()
        if self._shared_page and self._shared_page.is_closed():
            self._shared_page = None
        if self._shared_page:
            self._shared_page.unroute_all()
            self._shared_page.set_viewport_size(_VIEWPORT)
            self._shared_page.evaluate("[...jupyterapp.shell.widgets('main')].forEach(widget => widget.dispose())")
        for session in self.call_api("sessions"):
            self.call_api(f"sessions/{session['id']}", "DELETE")

    def close(self):
        self._shared_page = None
        self.close_notebook()
        if self._playwright:
            self.browser.close()
            self._playwright.stop()
        self.server.terminate()
        self.server.wait()
        shutil.rmtree(self._runtime_directory)


def start_lab_without_anywidget(directory, lab, provider):
    """Start a second server, on which the frontend scripts cannot load, and return its driver as a context manager.

    The server uses the mock `provider`, and shares the browser of the driver `lab`.
    """
    environment = provider.environment | {"AGSDK_MODEL": MODELS_BY_PROTOCOL["openai"]}
    return contextlib.closing(
        LabDriver(directory, environment, ["anywidget"], lab.browser, lab.fork_servers, fast_load=True)
    )
