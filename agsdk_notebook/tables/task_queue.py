"""The order of a round's tasks, and the random sample that ends a job whose remaining rows would all fail."""

import random
from collections import deque
from collections.abc import Iterable
from typing import Generic, TypeVar

#: This many consecutive failures start a sample.
MAX_CONSECUTIVE_FAILURES = 20
SAMPLE_SIZE = 10
#: The job is aborted when this many tasks of a sample have failed.
MAX_SAMPLE_FAILURES = 9

_Task = TypeVar("_Task")


class TaskQueue(Generic[_Task]):
    """Yields tasks in order. After too many consecutive failures, it yields only a random sample until that is done.

    Bad rows are often adjacent, so consecutive failures alone do not predict the remaining rows.
    """

    def __init__(self, tasks: Iterable[_Task]) -> None:
        self.consecutive_failure_count = 0
        self._pending_tasks = deque(tasks)
        self._sampling_threshold = MAX_CONSECUTIVE_FAILURES
        self._random = random.Random(0)
        self._unstarted_sample: deque[_Task] = deque()
        self._unfinished_sample: set[_Task] = set()
        self._sample_failure_count = 0

    @property
    def has_ready_task(self) -> bool:
        return bool(self._get_ready_tasks())

    @property
    def has_failed_sample(self) -> bool:
        return self._sample_failure_count >= MAX_SAMPLE_FAILURES

    def pop_task(self) -> _Task:
        return self._get_ready_tasks().popleft()

    def record_result(self, task: _Task, *, is_failure: bool) -> None:
        """Count the result of a task from `pop_task`, and start a sample if one is due."""
        if task in self._unfinished_sample:
            self._sample_failure_count += is_failure
            self._unfinished_sample.remove(task)
        elif not is_failure:
            self.consecutive_failure_count = 0
            self._sampling_threshold = MAX_CONSECUTIVE_FAILURES
        else:
            self.consecutive_failure_count += 1
            if self.consecutive_failure_count >= self._sampling_threshold and not self._unfinished_sample:
                self._start_sample()

    def skip_result(self, task: _Task) -> None:
        """Finish a task whose result predicts nothing about other tasks."""
        self._unfinished_sample.discard(task)

    def _get_ready_tasks(self) -> deque[_Task]:
        return self._unstarted_sample if self._unfinished_sample else self._pending_tasks

    def _start_sample(self) -> None:
        if len(self._pending_tasks) < SAMPLE_SIZE:
            return
        self._unstarted_sample = deque(self._random.sample(list(self._pending_tasks), SAMPLE_SIZE))
        self._unfinished_sample = set(self._unstarted_sample)
        self._pending_tasks = deque(task for task in self._pending_tasks if task not in self._unfinished_sample)
        self._sample_failure_count = 0
        # Each sample may fail by chance, so a long cluster of bad rows gets only a logarithmic number of them.
        self._sampling_threshold = 2 * self.consecutive_failure_count
