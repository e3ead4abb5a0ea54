"""`FrameJob`: the base of the operators whose result is a DataFrame, and the run that executes one."""

import abc
import sys
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from agsdk_notebook.agent.run import MeteredRun, Run, RunOwner
from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.table_options import FLAGS_BY_OPERATOR, JobOptions
from agsdk_notebook.tables.cost import JobLimits
from agsdk_notebook.tables.executor import RequestFactory
from agsdk_notebook.tables.garbage_collection import reduce_garbage_collection
from agsdk_notebook.tables.job import TableJob
from agsdk_notebook.tables.progress import JobProgress
from agsdk_notebook.text import pluralize
from agsdk_notebook.turn import Omission, Turn
from agsdk_notebook.values.omissions import report_omissions


class FrameJob(abc.ABC):
    """A validated job. Nothing is sent until `start`, and the constructor raises `InputError` for invalid input."""

    #: The operator's flag, such as "--each".
    flag: str
    request_factory: RequestFactory
    row_count: int
    #: The number of rows that have an error from the start.
    invalid_row_count = 0
    vote_count = 1
    #: What the job's requests lack of its table.
    omissions: Sequence[Omission] = ()

    def __init__(self, spec: TurnSpec, workspace: Workspace, prompt: str, options: JobOptions) -> None:
        spec.model.require_builtin_client(self.flag)
        self.spec = spec
        self.workspace = workspace
        self.prompt = prompt
        has_batch_option = "batch" in FLAGS_BY_OPERATOR[self.flag.removeprefix("--")]
        self.limits = replace(JobLimits.from_options(spec.model, options), has_batch_option=has_batch_option)

    def start(self, owner: RunOwner) -> Run:
        """Start the job. The run's turn has the result DataFrame as its `value`."""
        return _FrameRun(self, owner)

    async def fetch_frame(self, owner: RunOwner) -> pd.DataFrame:
        """Run the job and return its result. Raise `AgentError` if it fails or is stopped."""
        frame: pd.DataFrame = (await self.start(owner)).value
        return frame

    @property
    @abc.abstractmethod
    def notes(self) -> list[str]:
        """The notes for the user about what is sent."""

    @abc.abstractmethod
    async def build_preview(self) -> str:
        """Return the cost estimate and the first requests, without sending anything."""

    async def prepare_run(self, run: MeteredRun) -> None:  # noqa: B027
        """Adjust `run` before the first request."""

    @abc.abstractmethod
    async def run(self, table_job: TableJob, progress: JobProgress) -> None:
        """Send the job's requests through `table_job`. Raise `AgentError` if the job fails or is stopped."""

    @abc.abstractmethod
    def build_frame(self, turn: Turn, progress: JobProgress) -> pd.DataFrame | None:
        """Return the result after `run` has ended in any way, or None if there is none. It may add notes to `turn`."""


class _FrameRun(MeteredRun):
    """The execution of a `FrameJob`, as a turn that is not part of the conversation."""

    def __init__(self, job: FrameJob, owner: RunOwner) -> None:
        prompt = owner.workspace.credentials.get_redactor()(job.prompt)
        turn = Turn(prompt, str(job.spec.model), is_in_conversation=False, notes=job.notes)
        turn.cell_id = job.spec.cell.id
        turn.execution_id = job.spec.cell.execution_id
        report_omissions(turn, job.omissions)
        self._job = job
        self._progress = JobProgress(turn, job.row_count, job.invalid_row_count * job.vote_count, job.vote_count)
        super().__init__(turn, owner, job.limits.apply_consent(job.spec).create_confirmation_budget(turn))

    async def execute(self) -> None:
        job = self._job
        self.mark_started()
        self._progress.update_turn()  # `run_sync` displays the run at its first update.
        if job.spec.notes and not self.is_displayed:
            print(*job.spec.notes, sep="\n", file=sys.stderr)
        for earlier_run in self.stop_earlier_runs():
            self.turn.set_wait_status("Waiting for this cell's earlier run to end")
            await earlier_run.end_event.wait()
        await job.prepare_run(self)
        with reduce_garbage_collection():
            await job.run(TableJob(self, job.spec, job.request_factory, job.limits, self._progress), self._progress)

    def finalize(self) -> None:
        turn = self.turn
        job = self._job
        if self.has_started:  # The transcript gets a copy without `value`, so that it holds no reference to the frame.
            self.owner.record_turn(replace(turn))
        turn.value = frame = job.build_frame(turn, self._progress)
        report_omissions(turn, job.omissions)
        for note in job.notes:  # Files add notes and omissions when they are read.
            turn.add_note(note)
        if frame is None:
            return
        frame.attrs = {
            "prompt": self.workspace.credentials.redact(job.prompt),
            "model": str(job.spec.model),
            "total_tokens": turn.usage.total_tokens,
            "replayed_tokens": turn.usage.replayed_tokens,
            "cost_usd": turn.usage.cost_usd,
            "omissions": [omission.to_json() for omission in turn.omissions],
        } | frame.attrs
        if "error" in frame and self._progress.failed_count and job.vote_count == 1:
            turn.add_note(f"{pluralize(self._progress.failed_count, 'row')} failed: see the error column.")
