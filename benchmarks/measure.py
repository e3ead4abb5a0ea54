"""Shared fixtures: a mock provider on loopback, and a kernel that measures the resources that its cells use."""

import contextlib
import itertools
import random
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.peers import AGSDK
from tests.support.kernels import KernelDriver
from tests.support.provider import MockProvider

#: The header of every table that has one measurement per row.
RESULT_HEADER = ("benchmark", "measurement")
_WORDS = "the median of each region rose while its variance fell after outliers were removed from sales".split()  # noqa: SIM905
_TABLE_HEADER = "| name | share | note |\n|---|---|---|\n"


def compute_percentile(values, fraction):
    index = min(int(len(values) * fraction), len(values) - 1)
    return sorted(values)[index]


def map_concurrently(measure, cases):
    """Return `measure(case)` for each of `cases`, all at once. Use it only for measurements that mostly wait."""
    with ThreadPoolExecutor(len(cases)) as executor:
        return list(executor.map(measure, cases))


def generate_deltas(delta_count, content_type="mixed"):
    """Return a deterministic Markdown answer as `delta_count` strings of four characters.

    `content_type` is "mixed", "code block", "table" or "paragraph".
    """
    rng = random.Random(delta_count)

    def make_words(word_count):
        return " ".join(rng.choices(_WORDS, k=word_count))

    def make_code_line():
        variable = f"{rng.choice(_WORDS)}_{rng.randrange(99)}"
        return f"{variable} = frame.groupby('{make_words(1)}').mean()  # {make_words(2)}\n"

    def make_table_row():
        return f"| {make_words(2)} | {rng.random():.3f} | **{make_words(1)}** |\n"

    def make_section():
        heading = f"## {make_words(3)}"
        paragraph = f"{make_words(30)} **{make_words(2)}** `{make_words(1)}` {make_words(25)}."
        bullets = f"- {make_words(8)}\n- {make_words(6)}"
        code = "".join(make_code_line() for _ in range(3))
        rows = "".join(make_table_row() for _ in range(3))
        return f"{heading}\n\n{paragraph}\n\n{bullets}\n\n```python\n{code}```\n\n{_TABLE_HEADER}{rows}\n"

    text, make_chunk = {
        "mixed": ("", make_section),
        "code block": ("```python\n", make_code_line),
        "table": (_TABLE_HEADER, make_table_row),
        "paragraph": ("", lambda: make_words(9) + ". "),
    }[content_type]
    while len(text) < 4 * delta_count:
        text += make_chunk()
    return [text[start : start + 4] for start in range(0, 4 * delta_count, 4)]


@dataclass
class Measurement:
    """The resources that a sequence of cells used."""

    seconds: float
    cpu_seconds: float
    iopub_bytes: int
    #: The kernel's timestamp on the last execute reply.
    ended_at: float


class Footprint(NamedTuple):
    """The resources that a kernel holds at one moment."""

    megabytes: int
    open_file_count: int
    widget_count: int
    child_process_count: int


class Benchmark:
    """A running kernel with its mock provider and working directory."""

    def __init__(self, kernel, provider, directory):
        self.kernel = kernel
        self.provider = provider
        self.directory = directory
        self.iopub_bytes = 0
        session = kernel.client.iopub_channel.session
        deserialize = session.deserialize

        def count_and_deserialize(frames, **options):
            self.iopub_bytes += sum(map(len, frames))
            return deserialize(frames, **options)

        session.deserialize = count_and_deserialize

    @property
    def processes(self):
        return [self.kernel.process, *self.kernel.process.children(recursive=True)]

    @property
    def cpu_seconds(self):
        """The CPU time of the kernel and its child processes, including those that have exited."""
        return self._sum_over_processes(lambda process: sum(process.cpu_times()[:4]))

    @property
    def megabytes(self):
        """The resident memory of the kernel and its child processes."""
        return self._sum_over_processes(lambda process: process.memory_info().rss) / 1e6

    @property
    def peak_megabytes(self):
        """The kernel's peak resident memory. `ru_maxrss` would include the peak of the process that started it."""
        status = Path(f"/proc/{self.kernel.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6

    def _sum_over_processes(self, read_metric):
        total = 0
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += read_metric(process)
        return total

    def measure_footprint(self):
        """Return the kernel's `Footprint` after a garbage collection."""
        self.kernel.run("import gc; _ = gc.collect()")
        process = self.kernel.process
        return Footprint(
            megabytes=round(process.memory_info().rss / 1e6),
            open_file_count=process.num_fds(),
            widget_count=len(self.kernel.widgets),
            child_process_count=len(self.processes) - 1,
        )

    def run_cells(self, *cells, cell_ids=()):
        """Submit all of `cells` at once, as Run All does, and return their `Measurement`.

        The end time is the kernel's timestamp, so the client's delay in reading messages is not counted.
        """
        reply_timestamps = []

        def record_reply(message):
            if message["msg_type"] == "execute_reply":
                reply_timestamps.append(message["header"]["date"].timestamp())

        self.kernel.on_message = record_reply
        initial_cpu_seconds = self.cpu_seconds
        initial_iopub_bytes = self.iopub_bytes
        started_at = time.time()
        executions = [self.kernel.submit(code, cell_id) for code, cell_id in itertools.zip_longest(cells, cell_ids)]
        for execution in executions:
            self.kernel.wait_for_completion(execution, timeout=1800)
            assert execution.is_ok, execution.reply["evalue"]
        return Measurement(
            seconds=reply_timestamps[-1] - started_at,
            cpu_seconds=self.cpu_seconds - initial_cpu_seconds,
            iopub_bytes=self.iopub_bytes - initial_iopub_bytes,
            ended_at=reply_timestamps[-1],
        )

    def wait_until_idle(self):
        """Wait until background work, such as the preload of imports, no longer uses the CPU."""
        while True:
            initial_cpu_seconds = self.cpu_seconds
            time.sleep(0.3)
            if self.cpu_seconds - initial_cpu_seconds < 0.02:
                return


def build_environment(provider, *, replay=False):
    """Return the environment variables that direct every toolkit to the mock `provider`."""
    return provider.environment | {
        "AGSDK_MODEL": "openai/gpt-4o",
        "AGSDK_REPLAY": "on" if replay else "off",
        "OPENAI_API_KEY": "not-needed",
        "PYTHONDONTWRITEBYTECODE": "",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }


@contextlib.contextmanager
def create_workspace():
    """Yield a mock provider and a temporary directory, which several kernels can share."""
    with tempfile.TemporaryDirectory() as directory, contextlib.closing(MockProvider(strict=False)) as provider:
        provider.default_reply = "Yes."
        yield provider, Path(directory)


@contextlib.contextmanager
def start_benchmark(toolkit=AGSDK, *, warm_up=True, replay=False, workspace=None):
    """Start a kernel in the environment of `toolkit`, and yield its `Benchmark`.

    Args:
        toolkit: The toolkit to measure.
        warm_up: Whether to load the toolkit and run one prompt first.
        replay: Whether agsdk-notebook caches and replays answers.
        workspace: A `(provider, directory)` pair from `create_workspace`. By default a new one is created.
    """
    with contextlib.nullcontext(workspace) if workspace else create_workspace() as (provider, directory):
        kernel = KernelDriver(
            directory,
            python_executable=toolkit.ensure_installed(),
            IPYTHONDIR=str(directory / ".ipython"),
            **build_environment(provider, replay=replay),
        )
        with contextlib.closing(kernel):
            benchmark = Benchmark(kernel, provider, directory)
            if warm_up:
                benchmark.run_cells(toolkit.setup_code, toolkit.prompt_code)
                benchmark.wait_until_idle()
            yield benchmark
