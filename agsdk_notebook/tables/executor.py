"""Concurrent execution of a table job's uncached requests, within the rate limits and budgets."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from agsdk_notebook.agent.run import MeteredRun
from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.errors import InputError, ModelError, StoppedError, TooLongError
from agsdk_notebook.messages import Reply, Request, Text
from agsdk_notebook.providers import tokens
from agsdk_notebook.providers.base import StreamListener
from agsdk_notebook.providers.budget_gate import BudgetGate
from agsdk_notebook.providers.client import Client
from agsdk_notebook.providers.rate_limit.concurrency import MAX_CONCURRENCY
from agsdk_notebook.providers.rate_limit.retry import BulkPolicy, RetryPolicy
from agsdk_notebook.providers.replay.cache import ReplayCache
from agsdk_notebook.providers.structured_output import OutputSchema
from agsdk_notebook.tables.cost import JobLimits
from agsdk_notebook.tables.progress import JobProgress
from agsdk_notebook.tables.task_queue import MAX_CONSECUTIVE_FAILURES, MAX_SAMPLE_FAILURES, SAMPLE_SIZE, TaskQueue
from agsdk_notebook.text import pluralize
from agsdk_notebook.usage import Usage

UPDATE_INTERVAL_SECONDS = 0.05
#: Rows that finish within this time share a commit, which costs as much CPU time as a request.
_COMMIT_INTERVAL_SECONDS = 0.01
#: No task starts while the running tasks' files total this many bytes. A request holds several copies of its files.
MAX_RUNNING_FILE_BYTES = 32 * 10**6
#: The maximum number of rows in progress if they have tools, since each may occupy a thread.
_MAX_TOOL_ROW_COUNT = 256
RECORDED_FAILURE_MESSAGE = "This row failed when it was recorded."


@dataclass(slots=True, eq=False)
class RowTask:
    """One request and its result, for `row_count` rows."""

    #: The input of the `RequestFactory`. Requests are built on demand, because 100,000 would use too much memory.
    content: Any
    row_count: int = 1
    estimated_tokens: int = 0
    cache_key: str = ""
    value: object = None
    #: The value of the `error` column. Users' code and later prompts read these texts, so do not reword them.
    error: str | None = "Not asked: the run ended before this row."
    #: The text from which `value` was parsed.
    reply_text: str = ""
    #: Validates the reply in place of the job's schema. It has the row in its validation context.
    schema: OutputSchema | None = None
    #: The size of the files that `build_request` reads. The cache request has only their digests.
    file_bytes: int = 0
    #: For `--votes`: which of the row's independent answers this is.
    vote_index: int = 0
    #: For `--pack`: the serialized row.
    row_json: str = ""
    #: For a `RowRunner`: the cached reply to the task's first request, and the number of its tool calls.
    first_reply: Reply | None = None
    tool_call_count: int = 0
    #: Set for a pack. It gets the reply, and lowers `row_count` to the rows that the reply answers.
    read_pack_reply: Callable[[Reply], None] | None = None


@dataclass(slots=True)
class RoundStatistics:
    """The progress of one `run_tasks` call, from which its total cost is projected."""

    remaining_count: int = 0
    #: The number of new answers, and their usage without that of cut replies, which is not expected to recur.
    answer_count: int = 0
    answer_tokens: int = 0
    answer_usd: float = 0

    def record_answer(self, usage: Usage) -> None:
        self.answer_count += 1
        self.answer_tokens += usage.spent_tokens
        self.answer_usd += usage.spent_usd

    def project_remaining_usage(self) -> Usage:
        factor = self.remaining_count / max(self.answer_count, 1)
        return Usage(total_tokens=round(self.answer_tokens * factor), cost_usd=self.answer_usd * factor)


class RequestFactory(Protocol):
    """Builds the requests for a `RowTask` from its `content`."""

    #: The `value_name` of each prompt part that comes from a row, for diagnosing cache misses.
    row_value_names: Container[str]

    def build_request(self, content: Any) -> Request:
        """Return the request to send to the model. An `InputError` fails only this task."""

    def build_cache_request(self, content: Any) -> Request:
        """Return the request from which the cache key is computed. Its parts may be in a different order."""


class RowRunner(Protocol):
    """Answers a task with several requests, and runs the tool calls between them."""

    @property
    def running_tool_count(self) -> int:
        """The number of tasks that are waiting for a tool."""

    async def run_row(self, task: RowTask, executor: "RequestExecutor") -> tuple[Reply, bool]:
        """Return the stored answer of `task` with the usage of all its requests, and whether all were replayed."""


def build_task_cache_request(request_factory: RequestFactory, task: RowTask) -> Request:
    """Return the request from which the key of `task` is computed. The first vote has the key of a plain run."""
    request = request_factory.build_cache_request(task.content)
    if not task.vote_index:
        return request
    (message,) = request.messages
    vote_text = Text(f" vote {task.vote_index}", ("vote", str(task.vote_index)))
    return request.with_messages((message.with_parts((*message.parts, vote_text)),))


def estimate_task_tokens(request_factory: RequestFactory, task: RowTask, cache_request: Request) -> int:
    """Return the estimated prompt tokens of `task`, including those of its files if they are readable."""
    if task.file_bytes:
        with contextlib.suppress(InputError):  # The task fails when it is sent.
            return tokens.estimate_request_tokens(request_factory.build_request(task.content))
    return tokens.estimate_request_tokens(cache_request)


def select_uncached(
    tasks: Iterable[RowTask], request_factory: RequestFactory, replay_cache: ReplayCache | None
) -> Iterator[RowTask]:
    """Yield the tasks that have no recorded reply, with `estimated_tokens` set. No key is claimed."""
    for task in tasks:
        request = build_task_cache_request(request_factory, task)
        if not (replay_cache and replay_cache.find_record(request)):
            task.estimated_tokens = estimate_task_tokens(request_factory, task, request)
            yield task


class Backend:
    """The state that both ways to run a table job's uncached tasks have: online requests, and batches."""

    def __init__(self, schema: OutputSchema | None) -> None:
        self.statistics = RoundStatistics()
        self._schema = schema
        #: Once this is set, no new request starts. Requests in flight are already billed, so they may finish.
        self._abort_error: Exception | None = None

    def abort(self, error: Exception) -> None:
        """Start no more requests, and raise `error` from `run_tasks`. Online requests in flight finish first."""
        self._abort_error = self._abort_error or error

    def raise_if_aborted(self) -> None:
        if self._abort_error:
            raise self._abort_error

    def complete_task(self, task: RowTask, reply: Reply) -> None:
        task.value = reply.value if self._schema else reply.message.text.strip()
        task.reply_text = reply.message.text
        task.error = None
        task.content = None
        if task.read_pack_reply:
            task.read_pack_reply(reply)


class RequestExecutor(Backend, StreamListener):
    """Runs `RowTask`s on a pool of workers. It is also its client's usage recorder and stream listener."""

    def __init__(
        self,
        run: MeteredRun,
        spec: TurnSpec,
        request_factory: RequestFactory,
        limits: JobLimits,
        progress: JobProgress,
        replay_cache: ReplayCache | None,
        before_request: Callable[[], Awaitable[None]],
    ) -> None:
        """`before_request` is awaited before each request is admitted, one at a time. It may raise."""
        super().__init__(spec.schema)
        self.run = run
        self._limits = limits
        self._progress = progress
        self.request_factory = request_factory
        self._replay_cache = replay_cache
        self._before_request = before_request
        self._retry_policy = BulkPolicy(spec.resources.retry_limits, self._can_send, self._send_health_check)
        self._budget_gate = BudgetGate(spec.model, run.get_budgets, self._before_reserve, self._get_concurrency)
        self.client = Client(spec.model, spec.resources, self, replay_cache, self._retry_policy, self._budget_gate)
        self._workers: set[asyncio.Task[None]] = set()
        self._queue = TaskQueue[RowTask](())
        self._fail_fast = False
        self._row_runner: RowRunner | None = None
        self._counts_failures = True
        self._last_row_error: Exception | None = None
        self._has_failed_request = False
        self._is_usage_saved = True
        self._commit_task: asyncio.Task[None] | None = None
        self._next_commit_at = 0.0
        self._wait_status = ""
        self._running_file_bytes = 0

    async def run_tasks(
        self, tasks: Sequence[RowTask], *, fail_fast: bool = False, row_runner: RowRunner | None = None
    ) -> None:
        """Send the requests of `tasks`, and set each task's `value` or `error`.

        Raise the error that aborted the job, if any. With `fail_fast`, any failed task aborts the job.
        """
        self._queue = TaskQueue(tasks)
        # The rerun of a mostly answered job sends only the rows that failed before, so a sample of them would fail.
        self._counts_failures = self._progress.replayed_count <= self._progress.total_count / 2
        self._fail_fast = fail_fast
        self._row_runner = row_runner
        self.statistics = RoundStatistics(len(tasks))
        if tasks:
            with self.client.rate_limiter.lock:
                self.client.rate_limiter.concurrency.start_job()
        try:
            while self._spawn_workers():
                await asyncio.wait([next(iter(self._workers))], timeout=UPDATE_INTERVAL_SECONDS)
                self._show_progress()
        finally:
            for worker in self._workers:
                worker.cancel()
            await asyncio.gather(*self._workers, return_exceptions=True)
        self.raise_if_aborted()
        if self._queue.consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES and not self._progress.answered_count:
            raise ModelError(f"All rows failed. {self._last_row_error}")

    # The client's `UsageRecorder` and `StreamListener` methods

    def add_note(self, note: str) -> None:
        self.run.add_note(note)

    def mark_request_sent(self) -> None:
        self.run.mark_request_sent()

    def charge(self, usage: Usage, recorded_at: float | None = None) -> None:
        self.run.add_usage(usage, recorded_at)
        self._is_usage_saved = False

    def set_wait_status(self, status: str, seconds: float = 0) -> None:
        self._wait_status = status  # From a local model's startup, or from a wait for a shared budget.

    # Workers

    def _get_concurrency(self) -> int:
        return min(int(self.client.rate_limiter.concurrency.limit), self._limits.concurrency or MAX_CONCURRENCY)

    def _get_target_worker_count(self) -> int:
        worker_count = self._get_request_worker_count()
        if self._row_runner is None:
            return worker_count
        # A row that waits for a tool sends no request, so another row may start.
        return min(worker_count + self._row_runner.running_tool_count, self._limits.concurrency or _MAX_TOOL_ROW_COUNT)

    def _get_request_worker_count(self) -> int:
        if not (self._retry_policy.has_passed_first_request or self._has_failed_request):
            return 1  # The first request is sent alone, so that an invalid API key fails only one request.
        # Invalid answers also raise the concurrency limit, and every row would start before its failure is known.
        max_worker_count = MAX_CONSECUTIVE_FAILURES * max(self.statistics.answer_count, 1)
        return min(self._get_concurrency(), max_worker_count) + min(self._retry_policy.retrying_count, MAX_CONCURRENCY)

    def _spawn_workers(self) -> bool:
        """Start workers up to the concurrency limit. Return True if any is running."""
        while self._can_start_task() and len(self._workers) < self._get_target_worker_count():
            self._workers.add(asyncio.create_task(self._run_worker()))
        return bool(self._workers)

    def _can_start_task(self) -> bool:
        return (
            self._queue.has_ready_task and not self._abort_error and self._running_file_bytes < MAX_RUNNING_FILE_BYTES
        )

    async def _run_worker(self) -> None:
        """Run tasks until none is ready, the job is aborted, or there are too many workers."""
        try:
            while self._can_start_task() and len(self._workers) <= self._get_target_worker_count():
                task = self._queue.pop_task()
                self._running_file_bytes += task.file_bytes
                try:
                    await self._run_task(task)
                finally:
                    self._running_file_bytes -= task.file_bytes
                self._spawn_workers()
        except Exception as error:
            self.abort(error)
        self._workers.discard(asyncio.current_task())

    async def _run_task(self, task: RowTask) -> None:
        client = self.client
        schema = task.schema or self._schema
        try:
            if self._row_runner:
                reply, is_replayed = await self._row_runner.run_row(task, self)
            else:
                request = self.request_factory.build_request(task.content)
                await client.check_media_supported(request.messages[0])
                await client.check_context_window(task.estimated_tokens)
                reply, is_replayed = await client.fetch_reply(task.cache_key, request, self, schema)
        except (ModelError, InputError) as error:
            self.statistics.remaining_count -= 1
            self._fail_task(task, error)
            await self.save_usage()
            return
        self.complete_task(task, reply)
        self._queue.record_result(task, is_failure=False)
        self.statistics.remaining_count -= 1
        if is_replayed:
            self._progress.record_replayed(task.row_count, reply.usage)
        else:
            self._progress.record_answered(task.row_count)
            self.statistics.record_answer(reply.usage)
        await self.save_usage()
        if is_replayed or self._row_runner:
            return
        if stored_reply := await client.commit_reply(task.cache_key, self, schema):
            self.complete_task(task, stored_reply)

    async def _send_health_check(self, retry_policy: RetryPolicy) -> None:
        sender = await self.client.get_sender()
        await replace(sender, retry_policy=retry_policy).send_health_check()

    def _fail_task(self, task: RowTask, error: ModelError | InputError) -> None:
        """Set the task's error. Raise if the failure must abort the job."""
        task.error = str(error)
        if task.read_pack_reply and not error.is_systemic:  # The pack's rows are asked again.
            self._has_failed_request = True
            self._queue.skip_result(task)
            return
        self._progress.failed_count += task.row_count
        # A transient error reaches a row only when its retries have ended, and is then systemic if it affects all rows.
        if self._fail_fast or error.is_systemic:
            raise error
        if self._replay_cache and task.cache_key:
            self._replay_cache.record_failure(task.cache_key)
        self._has_failed_request |= isinstance(error, ModelError)
        # `TooLongError` and `InputError` are specific to the row, and are not billed.
        if isinstance(error, TooLongError | InputError) or not self._counts_failures:
            self._queue.skip_result(task)
            return
        self._last_row_error = error
        self._queue.record_result(task, is_failure=True)
        if self._queue.has_failed_sample:
            raise ModelError(
                f"The job was aborted after {MAX_CONSECUTIVE_FAILURES} consecutive rows failed, "
                f"and then {MAX_SAMPLE_FAILURES} of {SAMPLE_SIZE} random rows. {error}"
            ) from None

    async def save_usage(self) -> None:
        """Commit the usage and the queued replies before the next request, so a kill loses only the rows in flight.

        Raise `StoreError`, which aborts the job, if the disk is full or the store stays locked.
        """
        self._commit_task = self._commit_task or asyncio.create_task(self._commit_finished_rows())
        await self._commit_task  # Workers are cancelled only all together, so the task needs no shield.

    async def _commit_finished_rows(self) -> None:
        """Commit once for all rows that wait in `save_usage`, after a short wait for the requests in flight."""
        try:
            while self._retry_policy.in_flight_count and time.monotonic() < self._next_commit_at:
                await asyncio.sleep(_COMMIT_INTERVAL_SECONDS / 5)
        finally:
            self._commit_task = None
        if not self._is_usage_saved:
            self._is_usage_saved = True
            self.run.save_turn()
        store = self.run.workspace.store
        await store.wait_until_flushed()
        store.postpone_flush(2 * _COMMIT_INTERVAL_SECONDS)
        self._next_commit_at = time.monotonic() + _COMMIT_INTERVAL_SECONDS

    # Admission

    async def _before_reserve(self) -> None:
        self.raise_if_aborted()
        await self._before_request()

    def _can_send(self, estimated_tokens: int) -> bool:
        """Return whether `--concurrency` allows another request now. Raise the error that aborted the job, if any."""
        self.raise_if_aborted()
        return self._retry_policy.in_flight_count < (self._limits.concurrency or MAX_CONCURRENCY)

    # Status

    def _show_progress(self) -> None:
        policy = self._retry_policy
        action = "Stop again" if isinstance(self._abort_error, StoppedError) else "Stop twice"
        if self._abort_error and policy.in_flight_count:
            self._progress.update_turn(
                f"Waiting for {pluralize(policy.in_flight_count, 'request')} already paid for. {action} to end now"
            )
        elif self._abort_error and self._row_runner and (call_count := self._row_runner.running_tool_count):
            self._progress.update_turn(f"Waiting for {pluralize(call_count, 'tool call')}. {action} to end now")
        elif policy.wait_reason:
            self._progress.update_turn(policy.wait_reason, policy.wait_seconds)
        else:
            self._progress.update_turn(self._wait_status)
