"""Detection of a feedback loop, in which a watch trigger fires for files that its own runs write.

A file does not record its writer, and another process may write while the trigger's code executes. So a suspected loop
is tested by suspending the runs: another process continues to write, whereas a loop writes only when the runs continue.
"""

import contextlib
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from agsdk_notebook.turn import Turn

#: A loop is suspected when this many executions have each coincided with a write, and no write was external.
_SUSPICION_THRESHOLD = 3
#: A loop is confirmed when the writes have stopped during this many suspensions, and continued after each.
_CONFIRMATION_THRESHOLD = 3
#: A suspension lasts this many times as long as the suspected execution.
_SUSPENSION_FACTOR = 3
#: File modification times come from a coarser clock than `time.time()`.
_CLOCK_TOLERANCE_SECONDS = 0.02


@dataclass(eq=False)
class _Execution:
    """The time interval of one call of `--call`, `--on-reply` or a tool."""

    start: float
    end: float = math.inf


class FeedbackLoopDetector:
    """Decides whether the trigger's code causes the file writes. Only `record_file_writes` is thread-safe."""

    def __init__(self) -> None:
        self._executions: deque[_Execution] = deque(maxlen=100)
        self._unattributed_writes: deque[float] = deque(maxlen=1000)
        #: The executions that coincided with a write, since the last external write.
        self._suspects: list[_Execution] = []
        self._suspension_count = 0
        self._suspended_until = 0.0

    @property
    def is_looping(self) -> bool:
        return self._suspension_count > _CONFIRMATION_THRESHOLD

    @contextlib.contextmanager
    def track_user_code(self) -> Iterator[None]:
        """Record the `with` block as one execution."""
        execution = _Execution(time.time())
        self._executions.append(execution)
        try:
            yield
        finally:
            execution.end = time.time()

    def record_tool_calls(self, turn: Turn) -> None:
        """Record each tool call of `turn` as an execution that lasts until the next step."""
        end_times = [step.created_at for step in turn.steps[1:]] + [time.time()]
        self._executions += [
            _Execution(step.created_at, end) for step, end in zip(turn.steps, end_times, strict=False) if step.tool
        ]

    def record_file_writes(self, modification_times: Sequence[float]) -> None:
        """Store an event's Unix modification times for the next `attribute_writes`."""
        self._unattributed_writes.extend(modification_times)

    def attribute_writes(self) -> float:
        """Update `is_looping` from the recorded writes. Return the seconds for which no run may start."""
        while self._unattributed_writes:
            timestamp = self._unattributed_writes.popleft()
            for execution in reversed(list(self._executions)):
                if execution.start - _CLOCK_TOLERANCE_SECONDS <= timestamp <= execution.end:
                    self._add_suspect(execution)
                    break
            else:
                self.reset()
        return max(self._suspended_until - time.time(), 0)

    def _add_suspect(self, execution: _Execution) -> None:
        if execution in self._suspects:
            return
        self._suspects.append(execution)
        if len(self._suspects) >= _SUSPICION_THRESHOLD:
            now = time.time()
            if execution.start >= self._suspended_until:
                self._suspension_count += 1
            self._suspended_until = now + _SUSPENSION_FACTOR * (min(execution.end, now) - execution.start)

    def reset(self) -> None:
        self._suspects = []
        self._suspension_count = 0
        self._suspended_until = 0.0
