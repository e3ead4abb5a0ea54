"""`TaskTracker`: which tasks of a round need a submission, which wait for a batch, and the use of their results.

The store decides each task's state, because another run may submit, collect or finish the same request at any time.
"""

import asyncio
import contextlib
import functools
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from agsdk_notebook.agent.run import MeteredRun
from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.errors import InputError, ModelError, TooLongError
from agsdk_notebook.messages import Json, Reply
from agsdk_notebook.providers import tokens
from agsdk_notebook.providers.batches.base import BatchApi
from agsdk_notebook.providers.batches.selection import get_batch_api_class
from agsdk_notebook.providers.replay.cache import ReplayCache
from agsdk_notebook.providers.request_steps import validate_reply
from agsdk_notebook.store import batches, replies
from agsdk_notebook.store.batches import Claim, RowLocation, StoredBatch
from agsdk_notebook.store.replies import ReplyRecord
from agsdk_notebook.tables.batches import results
from agsdk_notebook.tables.executor import RequestFactory, RoundStatistics, RowTask
from agsdk_notebook.tables.progress import JobProgress
from agsdk_notebook.tables.task_queue import MAX_CONSECUTIVE_FAILURES
from agsdk_notebook.usage import Usage

#: A request is submitted once, and resubmitted at most twice.
MAX_ATTEMPTS = 3
#: A larger batch is submitted and collected in key order, so that each commit changes few pages of the store.
TASKS_PER_COMMIT = 1000


@dataclass(slots=True, eq=False)
class PackTask(RowTask):
    """The request for several `rows`. Its result stays on its claim, for other jobs, until all its rows are read."""

    rows: Sequence[RowTask] = ()
    #: Whether the job only reads the result of an earlier submission, and must not send `content` under `cache_key`.
    is_read_only: bool = False


@dataclass(slots=True, eq=False)
class PendingRequest:
    """A task that needs a submission."""

    task: RowTask
    #: The estimate for the reservation.
    prompt_tokens: int
    #: The ended batch that has the claim on the task's key, if any.
    batch_id: str | None = None
    #: The result of each earlier attempt.
    results: Sequence[Json] = ()
    min_output_tokens: int = 0


class TaskTracker:
    """Tracks the tasks of one run. `set_answer` puts a validated reply on a task."""

    def __init__(
        self,
        run: MeteredRun,
        spec: TurnSpec,
        request_factory: RequestFactory,
        progress: JobProgress,
        replay_cache: ReplayCache | None,
        set_answer: Callable[[RowTask, Reply], None],
    ) -> None:
        self.pending: dict[RowTask, PendingRequest] = {}
        #: The tasks in each open batch, by its id.
        self.waiting: dict[str, list[RowTask]] = {}
        #: The rows of a `--pack` job whose requests were dropped, and that `PackRunner` must group again.
        self.deferred_rows: set[RowTask] = set()
        #: Whether a batch was cancelled during this run, which then submits nothing more.
        self.is_cancelled = False
        #: With `--again`, only the replies that were stored before this time are replaced.
        self.job_started_at = time.time()
        self._run = run
        self._spec = spec
        self._request_factory = request_factory
        self._store = run.workspace.store
        self._set_answer = set_answer
        self._progress = progress
        self._replay_cache = replay_cache
        #: A run that starts after a cancellation is a new request for the rows that the batch did not finish.
        self._previously_cancelled_ids = {
            batch.id for batch in batches.load_batches(self._store) if batch.state in batches.CANCELLED_STATES
        }
        self._charged_batch_ids: set[str] = set()
        self._statistics = RoundStatistics()
        self._fail_fast = False
        self._fatal_error: Exception | None = None
        self._failure_count = 0
        self._last_row_error: ModelError | None = None

    @functools.cached_property
    def api(self) -> BatchApi:
        return get_batch_api_class(self._spec.model)(self._spec.model, self._spec.resources)

    @property
    def has_only_failures(self) -> bool:
        """Whether so many rows have failed, with no answer at all, that the remaining rows are expected to fail."""
        return self._failure_count >= MAX_CONSECUTIVE_FAILURES and not self._progress.answered_count

    def raise_if_only_failures(self) -> None:
        if self.has_only_failures:
            raise ModelError(f"All rows of a batch failed, so no more were submitted. {self._last_row_error}")

    async def start_round(self, tasks: Sequence[RowTask], statistics: RoundStatistics, *, fail_fast: bool) -> None:
        """Sort `tasks` into `pending` and `waiting`, and finish those whose results are stored."""
        self._statistics = statistics
        self._fail_fast = fail_fast
        await self._update_tasks(tasks, None)

    async def recheck_pending(self) -> None:
        """Remove the tasks from `pending` that another run has submitted or finished."""
        await self._update_tasks(list(self.pending), None)

    async def finish_batch(self, batch_id: str, batch: StoredBatch | None, *, is_charged: bool) -> None:
        """Finish or requeue the tasks of a batch that is no longer open. `is_charged` if this run paid for it.

        Raises:
            AgentError: A failure ends the job. All other results of the batch have been used.
        """
        if is_charged:
            self._charged_batch_ids.add(batch_id)
        collected_batch = batch if batch and batch.phase == "collected" else None
        if batch and batch.state in batches.CANCELLED_STATES and batch_id not in self._previously_cancelled_ids:
            self.is_cancelled = True
        tasks = self.waiting.pop(batch_id, [])
        if len(tasks) > TASKS_PER_COMMIT and collected_batch:
            tasks.sort(key=lambda task: task.cache_key)
        await self._update_tasks(tasks, collected_batch)

    def claim_requests(self, batch: StoredBatch, requests: Sequence[PendingRequest]) -> bool:
        """Store `batch`, and move `requests` to `waiting`. Return False if another run has changed one's state."""
        rows = [(request.task.cache_key, request.batch_id, json.dumps(request.results)) for request in requests]
        ignore_replies = self._replay_cache is None or self._spec.replay_mode == "again"
        packed_tasks = [request.task for request in requests if request.task.row_json or request.task.read_pack_reply]
        with self._store.transaction():
            if any(map(self._has_row_conflict, packed_tasks)):
                return False
            if not batches.claim_requests(self._store, batch, rows, ignore_replies=ignore_replies):
                return False
            for task in packed_tasks:
                if isinstance(task, PackTask):
                    batches.save_pack(self._store, task.cache_key, [row.cache_key for row in task.rows])
        self.waiting[batch.id] = [self.pending.pop(request.task).task for request in requests]
        self.pending = dict(self.pending)  # A dict frees the memory of removed items only in a copy.
        return True

    def locate_rows(self, rows: Sequence[RowTask]) -> dict[str, RowLocation]:
        """Return the location, by key, of each row of a `--pack` job that is claimed, or answered since its lookup."""
        keys = [row.cache_key for row in rows]
        locations = batches.locate_packed_rows(self._store, keys)
        claims = batches.load_claims(self._store, keys)
        answered_keys = filter(self._read_record, replies.find_stored_keys(self._store, keys))
        return locations | {key: RowLocation(key) for key in (*claims, *answered_keys)}

    def fail_pending(self, request: PendingRequest, error: ModelError | InputError) -> None:
        """Set the error of a request that cannot be sent. Raise if the failure must abort the job."""
        del self.pending[request.task]
        self._fail_task(request.task, error, request.batch_id)
        self._raise_if_fatal()

    def release_pending(self) -> list[RowTask]:
        """Delete the claims of the pending tasks, so that they can be sent online, and return those tasks."""
        for request in self.pending.values():
            if request.batch_id:
                batches.delete_claim(self._store, request.task.cache_key, request.batch_id)
        tasks = list(self.pending)
        self.pending.clear()
        return tasks

    async def _update_tasks(self, tasks: Sequence[RowTask], collected_batch: StoredBatch | None) -> None:
        """Set the state of `tasks` from the store. `collected_batch` is the batch that they waited for, if any."""
        for start in range(0, len(tasks), TASKS_PER_COMMIT):
            chunk = tasks[start : start + TASKS_PER_COMMIT]
            keys = [task.cache_key for task in chunk]
            claims = batches.load_claims(self._store, keys)
            # Another run deletes a claim together with writing its reply, so the replies are read second.
            answered_keys = replies.find_stored_keys(self._store, keys)
            new_answers: list[RowTask] = []
            for task in chunk:
                self.pending.pop(task, None)
                claim = claims.get(task.cache_key)
                if task.cache_key in answered_keys and (record := self._read_record(task.cache_key)):
                    self._use_record(task, record, claim)
                elif claim is None and self._has_row_conflict(task):
                    self._defer_task(task)
                elif claim is None and collected_batch:
                    error = ModelError("Another run collected this row's batch, and stored no answer. Ask again.")
                    self._fail_task(task, error, None)
                elif claim is None:
                    self._add_pending(PendingRequest(task, self._estimate_max_tokens(task)))
                elif claim.phase in batches.OPEN_PHASES:
                    self.waiting.setdefault(claim.batch_id, []).append(task)
                elif self._use_results(task, claim):
                    new_answers.append(task)
            await self._commit_answers(new_answers)
        self._raise_if_fatal()

    def _has_row_conflict(self, task: RowTask) -> bool:
        """Return whether `task` belongs to a `--pack` job, and another request has one of its rows."""
        if not (task.row_json or task.read_pack_reply):
            return False
        return any(location.request_key != task.cache_key for location in self.locate_rows(_get_rows(task)).values())

    def _add_pending(self, request: PendingRequest) -> None:
        task = request.task
        if not is_read_only(task):
            self.pending[task] = request
            return
        if request.batch_id:
            batches.delete_claim(self._store, task.cache_key, request.batch_id)
        self._defer_task(task)

    def _defer_task(self, task: RowTask) -> None:
        self.deferred_rows.update(_get_rows(task))
        self._statistics.remaining_count -= 1

    def _estimate_max_tokens(self, task: RowTask) -> int:
        """Return the prompt tokens to reserve for `task`, whose own estimate is a lower bound for attachments."""
        if task.estimated_tokens >= tokens.MIN_TOKENS_PER_ATTACHMENT:
            with contextlib.suppress(InputError):  # The task fails when it is submitted.
                return tokens.estimate_max_request_tokens(self._request_factory.build_request(task.content))
        return task.estimated_tokens

    async def _commit_answers(self, tasks: Sequence[RowTask]) -> None:
        self._run.save_turn()
        await self._store.wait_until_flushed()
        keys = [task.cache_key for task in tasks]
        conflicting_records = await self._replay_cache.commit_all(keys) if self._replay_cache else {}
        for task in tasks:
            if record := conflicting_records.get(task.cache_key):
                with contextlib.suppress(ValueError):  # Another run stored its answer first.
                    self._set_answer(task, validate_reply(record.reply, task.schema or self._spec.schema))
        self._progress.update_turn()
        await asyncio.sleep(0)

    def _read_record(self, cache_key: str) -> ReplyRecord | None:
        """Return the reply that another run has stored for `cache_key` since its lookup, or None."""
        record = replies.read_record(self._store, cache_key) if self._replay_cache else None
        is_outdated = record and self._spec.replay_mode == "again" and record.created_at < self.job_started_at
        return None if is_outdated else record

    def _use_record(self, task: RowTask, record: ReplyRecord, claim: Claim | None) -> None:
        assert self._replay_cache
        if claim and not task.read_pack_reply:
            batches.delete_claim(self._store, task.cache_key, claim.batch_id)
        try:
            reply = validate_reply(record.reply, task.schema or self._spec.schema)
        except ValueError:
            self._fail_task(task, ModelError("Another run stored an answer that fails validation. Ask again."), None)
            return
        if not task.read_pack_reply:
            self._replay_cache.use_record(task.cache_key, record)
        self._complete_task(task, reply, record.created_at)

    def _use_results(self, task: RowTask, claim: Claim) -> bool:
        """Finish `task` with the results in `claim`, or make it pending. Return whether it has a new answer."""
        attempts: list[Json] = self._store.loads(claim.earlier_results)
        is_cancelled = claim.result is None and claim.state in batches.CANCELLED_STATES
        if is_cancelled and claim.batch_id not in self._previously_cancelled_ids:
            self._fail_task(task, InputError("Not asked: its batch was cancelled."), claim.batch_id)
            return False
        if claim.phase == "collected" and not is_cancelled:
            attempts.append(self._store.loads(claim.result or "{}"))
            schema = task.schema or self._spec.schema
            try:
                reply = results.check_results(self.api, attempts, schema, self._store.redact)
            except ModelError as error:
                if not error.retryable or len(attempts) >= MAX_ATTEMPTS:
                    error.retryable = False
                    self._fail_task(task, error, claim.batch_id)
                    self._failure_count += not (isinstance(error, TooLongError) or task.read_pack_reply)
                    self._last_row_error = error
                    return False
            else:
                self._complete_task(task, reply, None if claim.batch_id in self._charged_batch_ids else time.time())
                if task.read_pack_reply:  # `PackRunner` records the answers, and releases the claim.
                    return False
                if self._replay_cache:
                    self._replay_cache.record_reply(task.cache_key, reply)
                batches.delete_claim(self._store, task.cache_key, claim.batch_id)
                return True
        prompt_tokens = self._estimate_max_tokens(task) + results.count_feedback_tokens(attempts)
        min_output_tokens = results.get_min_output_tokens(attempts)
        self._add_pending(PendingRequest(task, prompt_tokens, claim.batch_id, attempts, min_output_tokens))
        return False

    def _complete_task(self, task: RowTask, reply: Reply, recorded_at: float | None) -> None:
        """Set the task's value. `recorded_at` is None if this run paid for `reply`."""
        self._set_answer(task, reply)
        self._statistics.remaining_count -= 1
        if recorded_at is None:
            self._progress.record_answered(task.row_count)
            self._statistics.record_answer(reply.usage)
        else:
            self._progress.record_replayed(task.row_count, reply.usage)
            self._run.add_usage(Usage.from_replayed(reply.usage), recorded_at)

    def _fail_task(self, task: RowTask, error: ModelError | InputError, batch_id: str | None) -> None:
        """Set the task's error, and delete the claim of `batch_id`, so that a later run asks again."""
        task.error = str(error)
        if not task.read_pack_reply:  # A pack's rows are asked again.
            self._progress.failed_count += task.row_count
        self._statistics.remaining_count -= 1
        if batch_id:
            batches.delete_claim(self._store, task.cache_key, batch_id)
        if self._fail_fast or error.is_systemic:
            self._fatal_error = self._fatal_error or error
        elif self._replay_cache and not task.read_pack_reply:
            self._replay_cache.record_failure(task.cache_key)

    def _raise_if_fatal(self) -> None:
        if self._fatal_error:
            raise self._fatal_error


def is_read_only(task: RowTask) -> bool:
    return isinstance(task, PackTask) and task.is_read_only


def _get_rows(task: RowTask) -> Sequence[RowTask]:
    return task.rows if isinstance(task, PackTask) else [task]
