"""The progress of a table job: row counts, and estimates of its rate, remaining time and total cost."""

import math
import time

from agsdk_notebook.text import format_dollars, format_duration, pluralize
from agsdk_notebook.turn import Turn
from agsdk_notebook.usage import Usage


class JobProgress:
    """Counts a job's rows and publishes the counts on its turn. A row counts once for each of its votes."""

    def __init__(self, turn: Turn, row_count: int, failed_count: int = 0, vote_count: int = 1) -> None:
        self._turn = turn
        self._vote_count = vote_count
        self.row_count = row_count
        self.total_count = row_count * vote_count
        #: Includes `replayed_count`.
        self.answered_count = 0
        self.replayed_count = 0
        self.failed_count = failed_count
        #: The original cost of the replayed rows, or None if the cost of any is unknown.
        self.replayed_usd: float | None = 0
        self._started_at = time.monotonic()
        self.update_turn()

    def record_replayed(self, row_count: int, usage: Usage) -> None:
        self.answered_count += row_count
        self.replayed_count += row_count
        if self.replayed_usd is None or usage.cost_usd is None:
            self.replayed_usd = None
        else:
            self.replayed_usd += usage.cost_usd

    def record_answered(self, row_count: int) -> None:
        self.answered_count += row_count

    def retract_result(self, *, is_failure: bool) -> None:
        """Stop counting the result of one row, which is asked again."""
        self.failed_count -= is_failure
        self.answered_count -= not is_failure
        self.replayed_count = min(self.replayed_count, self.answered_count)

    def format_total(self) -> str:
        return pluralize(self.total_count, "vote" if self._vote_count > 1 else "row")

    @property
    def cost_per_row(self) -> float | None:
        """The mean cost of the answered rows in dollars, including replayed ones, or None if it is unknown."""
        usage = self._turn.usage
        if not self.answered_count or self.replayed_usd is None or usage.has_unpriced_requests:
            return None
        return ((usage.cost_usd or 0) + self.replayed_usd) / self.answered_count * self._vote_count

    def start_timer(self) -> None:
        """Restart the timer from which the rate is computed."""
        self._started_at = time.monotonic()

    def update_turn(self, wait_reason: str = "", wait_seconds: float = 0) -> None:
        """Copy the counts, estimates and wait status to the turn, and notify its listeners."""
        turn = self._turn
        turn.row_progress = (math.ceil(self.answered_count / self._vote_count), self.row_count)
        turn.wait_reason = wait_reason
        turn.wait_seconds = wait_seconds
        counts = {"failed": self.failed_count, "replayed": self.replayed_count}
        turn.progress_details = [
            f"{pluralize(count, 'vote')} {label}" if self._vote_count > 1 else f"{count:,} {label}"
            for label, count in counts.items()
            if count
        ]
        turn.progress_estimates = self._format_estimates()
        turn.notify_changed()

    def _format_estimates(self) -> list[str]:
        new_count = self.answered_count - self.replayed_count
        remaining_count = self.total_count - self.answered_count - self.failed_count
        if not (new_count and remaining_count):
            return []
        rows_per_second = new_count / self._vote_count / max(time.monotonic() - self._started_at, 0.001)
        estimates = [
            f"{rows_per_second:,.0f} rows/s" if rows_per_second >= 2 else f"{rows_per_second * 60:.1f} rows/min",
            f"{format_duration(remaining_count / self._vote_count / rows_per_second)} left",
        ]
        if spent_usd := self._turn.usage.cost_usd:
            estimates.append(f"about {format_dollars(spent_usd * (new_count + remaining_count) / new_count)} in total")
        return estimates
