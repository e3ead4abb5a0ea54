"""The `cron` and `every` event sources, and the parser for durations."""

import asyncio
import math
import os
import re
import time
import zoneinfo
from datetime import datetime, timedelta

import tzlocal
from croniter import CroniterError, croniter

from agsdk_notebook.arguments import check_arguments
from agsdk_notebook.errors import InputError, suggest_name
from agsdk_notebook.triggers.sources.base import EventSink, EventSource

_CRON_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PATTERN = r"(\d+(?:\.\d+)?|\.\d+)(ms|s|m|h|d)"


class CronSource(EventSource):
    """Fires on a cron schedule in the time zone `tz`."""

    kind = "cron"

    @check_arguments
    def __init__(self, schedule: str, tz: str | None = None, *, catch_up: bool = False) -> None:
        self.schedule = schedule.strip()
        self.catch_up = catch_up
        self.time_zone = _load_time_zone(tz)
        fields = _CRON_ALIASES.get(self.schedule.lower(), self.schedule).split()
        if len(fields) != 5:
            raise InputError(
                f'{schedule!r} is not a schedule. Give five fields in quotes, as in "0 9 * * MON-FRI", '
                f"or one of {', '.join(_CRON_ALIASES)}."
            )
        self._expression = " ".join(fields)
        self._has_fixed_time = not fields[0].startswith("*") and not fields[1].startswith("*")
        try:
            self.next_fire_at = self.get_next_fire_time(time.time())
        except (CroniterError, ValueError) as error:
            reason = "no date matches it" if "failed to find" in str(error) else str(error).rstrip(".")
            raise InputError(f"{schedule!r} is not a schedule: {reason}. Use minute hour day month weekday.") from None

    @property
    def description(self) -> str:
        return f"{self.schedule} ({self.time_zone})"

    def get_next_fire_time(self, after: float) -> float:
        """Return the Unix time of the first tick later than `after`.

        A change of UTC offset is handled as in Debian's cron: a schedule with a fixed time fires exactly once, and
        one with a wildcard minute or hour follows the clock. croniter is given only naive local times.
        """
        offset_change = abs(self._get_utc_offset(after + 86400) - self._get_utc_offset(after - 86400))
        local_times = croniter(self._expression, self._to_local_time(after) - offset_change)
        earliest = math.inf
        while True:
            timestamps = self._get_fire_timestamps(local_times.get_next(datetime))
            if timestamps and timestamps[0] >= earliest:
                return earliest
            for timestamp in timestamps:
                if timestamp > after:
                    earliest = min(earliest, timestamp)

    def _get_fire_timestamps(self, local_time: datetime) -> list[float]:
        """Return the Unix times at which to fire for `local_time`, which a clock change may repeat or skip."""
        first, second = (local_time.replace(tzinfo=self.time_zone, fold=fold).timestamp() for fold in (0, 1))
        if first <= second:
            return [first] if self._has_fixed_time else [first, second]
        # The clock skips `local_time`. A schedule with a fixed time fires in the first minute after the gap.
        if not self._has_fixed_time:
            return []
        candidates = range(int(second), int(first) + 1, 60)
        return [next(timestamp for timestamp in candidates if self._to_local_time(timestamp) > local_time)]

    def _to_local_time(self, timestamp: float) -> datetime:
        return datetime.fromtimestamp(timestamp, self.time_zone).replace(tzinfo=None)

    def _get_utc_offset(self, timestamp: float) -> timedelta:
        return datetime.fromtimestamp(timestamp, self.time_zone).utcoffset() or timedelta()

    async def run(self, trigger: EventSink) -> None:
        last_tick = trigger.inbox.state.get_last_tick()
        due_at = self.get_next_fire_time(last_tick if self.catch_up and last_tick else time.time())
        while True:
            if due_at <= time.time():
                trigger.enqueue_tick()
                due_at = self.get_next_fire_time(time.time())
            self.next_fire_at = due_at
            trigger.inbox.state.record_tick()
            trigger.notify_change()
            while (remaining_seconds := due_at - time.time()) > 0:
                await asyncio.sleep(min(remaining_seconds, trigger.timing.clock_poll_seconds))


class IntervalSource(EventSource):
    """Fires at a fixed interval, counted from the trigger's start."""

    kind = "every"

    def __init__(self, interval: str | float) -> None:
        self.interval_seconds = parse_interval_seconds(interval)
        self._interval_text = _normalize_interval(interval)
        self.next_fire_at = time.time() + self.interval_seconds

    @property
    def description(self) -> str:
        return self._interval_text

    async def run(self, trigger: EventSink) -> None:
        started_at = time.monotonic()
        tick_count = 0
        while True:
            # Due times are relative to `started_at`, so delays do not accumulate and missed ticks are coalesced.
            tick_count = max(tick_count, int((time.monotonic() - started_at) / self.interval_seconds)) + 1
            due_at = started_at + tick_count * self.interval_seconds
            self.next_fire_at = time.time() + due_at - time.monotonic()
            trigger.notify_change()
            while (remaining_seconds := due_at - time.monotonic()) > 0:
                # A sleep can overshoot by 0.1% of its duration, so each sleep is kept short.
                await asyncio.sleep(min(remaining_seconds, trigger.timing.clock_poll_seconds))
            trigger.enqueue_tick()


def parse_interval_seconds(interval: str | float) -> float:
    """Convert a duration such as "1h30m" or 90 to seconds. Raise InputError unless it is from 10 ms to 366 days."""
    text = _normalize_interval(interval)
    components = re.findall(_DURATION_PATTERN, text) if re.fullmatch(f"(?:{_DURATION_PATTERN})+", text) else []
    seconds = sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in components)
    if not 0.01 <= seconds <= 366 * 86400:
        raise InputError(f"{interval!r} is not an interval from 10ms to a year. Write 30s, 5m, 1h30m or 90.")
    return seconds


def _normalize_interval(interval: str | float) -> str:
    """Return `interval` in lower case, without spaces, and with the unit "s" if it is only a number."""
    return re.sub(r"^[\d.]+$", r"\g<0>s", "".join(str(interval).lower().split()))


def _load_time_zone(name: str | None) -> zoneinfo.ZoneInfo:
    """Return the time zone `name`, or the local zone for None. Raise InputError with a suggestion if unknown."""
    try:
        return tzlocal.get_localzone() if name is None else zoneinfo.ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        if name is None:
            setting = f"TZ={os.environ['TZ']!r}" if "TZ" in os.environ else "The system's time zone"
            raise InputError(
                f"{setting} is not an IANA time zone name. Set --tz (tz=) or TZ to a name such as Europe/Berlin."
            ) from None
        zone_names = zoneinfo.available_timezones()
        city_matches = (zone for zone in sorted(zone_names) if zone.lower().endswith(name.lower()))
        suggestion = suggest_name(next(city_matches, name), zone_names)
        remedy = suggestion or " Set --tz (tz=) to a name such as Europe/Berlin."
        raise InputError(f"Unknown time zone {name!r}.{remedy}") from None
