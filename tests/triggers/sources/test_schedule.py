"""The `every` and `cron` event sources: parsing, fire times and missed ticks."""

import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
import tzlocal.unix
from cronsim import CronSim
from hypothesis import given, settings
from hypothesis import strategies as st

from agsdk_notebook import InputError
from agsdk_notebook.triggers.sources import schedule
from agsdk_notebook.triggers.sources.schedule import CronSource, IntervalSource
from tests.support.waiting import wait_until_async

SECONDS_PER_DAY = 86400
#: A time zone, and the UTC time of a daylight saving transition or a leap day.
CALENDAR_TRANSITIONS = [
    ("America/New_York", "2027-03-14T07:00"),
    ("America/New_York", "2027-11-07T06:00"),
    ("Europe/Berlin", "2027-03-28T01:00"),
    ("Europe/Berlin", "2027-10-31T01:00"),
    ("America/Santiago", "2027-09-05T04:00"),
    ("Asia/Kolkata", "2028-02-29T00:00"),
]


def list_fire_times(source, timestamp, count):
    """Return the first `count` fire times of `source` after `timestamp`."""
    fire_times = []
    for _ in range(count):
        timestamp = source.get_next_fire_time(timestamp)
        fire_times.append(timestamp)
    return fire_times


@settings(max_examples=400)
@given(
    st.tuples(
        st.sampled_from(["*", "*/20", "0", "30", "15,45", "5-7"]),
        st.sampled_from(["*", "*/3", "0", "1", "2", "1-3", "23"]),
        st.sampled_from(["*", "*", "7", "14,28-31"]),
        st.sampled_from(["*", "*", "FEB-NOV"]),
        st.sampled_from(["*", "*", "SUN", "MON-FRI"]),
    ).map(" ".join),
    st.sampled_from(CALENDAR_TRANSITIONS),
    st.integers(1, 26 * 3600),
)
@pytest.mark.slow
def test_cron_fire_times_match_debian_cron_around_transitions(expression, transition, seconds_before):
    time_zone, transition_time = transition
    start = datetime.fromisoformat(transition_time).replace(tzinfo=UTC) - timedelta(seconds=seconds_before)
    oracle = CronSim(expression, start.astimezone(ZoneInfo(time_zone)))
    expected = [next(oracle).timestamp() for _ in range(12)]
    assert list_fire_times(CronSource(expression, time_zone), start.timestamp(), 12) == expected


def test_daily_cron_fires_once_in_repeated_hour_at_end_of_daylight_saving():
    midnight = datetime(2027, 11, 7, tzinfo=ZoneInfo("America/New_York")).timestamp()
    fire_times = list_fire_times(CronSource("30 1 * * *", "America/New_York"), midnight, 2)
    assert [(fire_time - midnight) / 3600 for fire_time in fire_times] == [1.5, 26.5]


def test_cron_alias_is_case_insensitive():
    assert CronSource("@DAILY", "UTC").get_next_fire_time(1) == SECONDS_PER_DAY


@pytest.mark.parametrize(
    ("expression", "time_zone", "message"),
    [
        ("0 0 31 2 *", None, "no date matches it"),
        ("* * * * * *", None, "five fields"),
        ("61 * * * *", None, "not a schedule"),
        ("@reboot", None, "@daily"),
        ("@daily", "berlin", "Did you mean 'Europe/Berlin'"),
        ("@daily", "../etc", "Unknown time zone"),
    ],
)
def test_invalid_cron_expression_or_time_zone_is_rejected(expression, time_zone, message):
    with pytest.raises(InputError, match=message):
        CronSource(expression, time_zone)


@pytest.mark.parametrize(
    ("interval", "expected_seconds"),
    [("30s", 30), ("5M", 300), ("1h30m", 5400), ("1h 30m", 5400), ("90", 90), (0.5, 0.5), ("2d", 172800)],
)
def test_interval_is_parsed_to_seconds(interval, expected_seconds):
    assert IntervalSource(interval).interval_seconds == expected_seconds


@pytest.mark.parametrize("interval", ["0", "-1", "5 minutes", "1h30", "", "nan", "1e9", "1.2.3"])
def test_invalid_interval_is_rejected(interval):
    with pytest.raises(InputError, match="not an interval"):
        IntervalSource(interval)


async def test_interval_ticks_missed_while_event_loop_is_blocked_fire_once(session, monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(schedule, "time", SimpleNamespace(time=lambda: clock.seconds, monotonic=lambda: clock.seconds))
    trigger = await session.triggers.every("tick", "60s", "tick")
    tick_times = []
    monkeypatch.setattr(trigger, "enqueue_tick", lambda: tick_times.append(clock.seconds))

    def advance_until_first_tick():
        if not tick_times:
            clock.seconds = trigger.next_fire_at
        return tick_times

    await wait_until_async(advance_until_first_tick)
    first_tick_time = clock.seconds
    clock.seconds += 630
    await wait_until_async(lambda: trigger.next_fire_at > clock.seconds)
    assert tick_times == [first_tick_time, first_tick_time + 630]
    assert trigger.next_fire_at == first_tick_time + 660


@pytest.fixture
def wall_clock(monkeypatch):
    """Freeze `time.time()` to within a millisecond of the returned object's `seconds`."""
    get_real_time = time.time
    clock = SimpleNamespace(seconds=get_real_time())
    monkeypatch.setattr(time, "time", lambda: clock.seconds + get_real_time() % 1e-3)
    return clock


async def test_cron_ticks_missed_during_system_suspend_fire_once(session, wall_clock):
    trigger = await session.triggers.cron("daily", "@daily", "Morning", fresh=True)
    await wait_until_async(trigger.inbox.state.get_last_tick)
    wall_clock.seconds += 3 * SECONDS_PER_DAY
    await wait_until_async(lambda: trigger.inbox.state.run_count == 1 and trigger.next_fire_at > wall_clock.seconds)
    assert len(session.triggers.runs()) == 1


@pytest.mark.parametrize(("catch_up", "expected_run_count"), [(True, 1), (False, 0)])
async def test_cron_ticks_missed_between_sessions_fire_once_only_with_catch_up(
    open_session, wall_clock, catch_up, expected_run_count
):
    session = open_session()
    trigger = await session.triggers.cron("daily", "@daily", "Morning", fresh=True)
    await wait_until_async(trigger.inbox.state.get_last_tick)
    await session.close()

    wall_clock.seconds += 3 * SECONDS_PER_DAY
    session = open_session()
    trigger = await session.triggers.cron("daily", "@daily", "Morning", fresh=True, catch_up=catch_up)
    await wait_until_async(lambda: trigger.inbox.state.get_last_tick() >= wall_clock.seconds)
    assert len(session.triggers.runs()) == expected_run_count
    await wait_until_async(lambda: trigger.inbox.state.run_count == expected_run_count)


def test_posix_tz_variable_is_named_in_error(monkeypatch):
    monkeypatch.setenv("TZ", "CST-8")
    monkeypatch.setattr(tzlocal.unix, "_cache_tz", None)
    with pytest.raises(InputError, match=r"TZ='CST-8' is not an IANA time zone name\. Set --tz"):
        CronSource("@daily")
