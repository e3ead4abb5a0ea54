"""The Python API accepts NumPy numbers, and raises `InputError` for an argument of the wrong type."""

import numpy as np
import pytest

from agsdk_notebook import InputError
from agsdk_notebook.providers.model_parser import parse_model
from tests.support.provider import MockError
from tests.support.trigger_events import fire_and_wait


@pytest.mark.parametrize("number_type", [np.int64, np.uint8, np.float32, np.float64])
async def test_numpy_numbers_are_accepted_as_table_options(chat, provider, number_type):
    options = {"sample": number_type(3), "limit": number_type(2), "concurrency": number_type(1)}
    frame = await chat.each(list("abcde"), "{{row}}", max_cost=number_type(200) * np.float32(1000), **options)
    assert frame.answer.notna().tolist() == [True, True, False]


async def test_numpy_number_is_accepted_as_concurrency_of_over(chat, provider):
    provider.default_reply = "Two letters."
    assert (await chat.ask("Count", over=["a", "b"], concurrency=np.int64(1), cells=np.int64(0))).text == "Two letters."


def test_numpy_number_is_accepted_as_label_sample_size(session):
    assert session.label(list("abc"), schema=bool, sample=np.int64(2)).attrs["drawn"] == 2


@pytest.mark.parametrize("limit", [np.int64(0), np.float64(1.5), float("nan"), float("inf"), "1"])
async def test_limit_that_is_no_positive_integer_is_rejected(chat, limit):
    with pytest.raises(InputError, match="--limit must be a positive integer"):
        await chat.each(["a"], "{{row}}", limit=limit)


async def test_numpy_settings_are_sent_and_stored(open_session, provider):
    session = open_session()
    session.current_chat.use("openai/gpt-4o", max_tokens=np.int64(100), temperature=np.float32(0.5))
    session.current_chat.budget = np.int64(50_000)
    await session.current_chat.ask("Hi")
    await session.close()
    chat = await open_session().resume()
    assert provider.requests[0].body["temperature"] == 0.5
    assert (chat.model.max_tokens, chat.budget) == (100, 50_000)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_tokens": "100"}, "max_tokens must be a number or None, got str"),
        ({"temperature": "0"}, "temperature must be a number or None, got str"),
        ({"base_url": 8080}, "base_url must be a string or None, got int"),
        ({"key_env": b"KEY"}, "key_env must be a string or None, got bytes"),
        ({"priced_as": 4}, "priced_as must be a string or None, got int"),
        ({"headers": 1}, "must be NAME=VARIABLE"),
        ({"headers": {"X-Team": 1}}, "must be NAME=VARIABLE"),
        ({"headers": [("X-Team",)]}, "must be NAME=VARIABLE"),
    ],
)
def test_model_setting_of_wrong_type_is_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        parse_model("openai/m", **settings)


@pytest.mark.parametrize(
    ("method", "arguments", "options", "parameter"),
    [
        ("every", (1, "1h", "Hi"), {}, "name"),
        ("every", ("a", "1h", None), {}, "prompt"),
        ("every", ("a", "1h", "Hi"), {"alert_if": True}, "alert_if"),
        ("every", ("a", "1h", "Hi"), {"chat": 1}, "name"),
        ("cron", ("a", 9, "Hi"), {}, "schedule"),
        ("cron", ("a", "@daily", "Hi"), {"tz": 1}, "tz"),
        ("watch", ("a", None, "Hi"), {}, "path"),
        ("watch", ("a", "data", "Hi"), {"glob": 1}, "glob"),
        ("webhook", ("a", 1, "Hi"), {"port": 0}, "path"),
        ("webhook", ("a", "/a", "Hi"), {"port": 0, "secret_env": 1}, "secret_env"),
        ("reaction", ("a", 1, "Hi"), {}, "emoji"),
        ("load", (None,), {}, "path"),
    ],
)
async def test_trigger_argument_of_wrong_type_is_rejected(session, method, arguments, options, parameter):
    with pytest.raises(InputError, match=f"^{parameter} must be a string"):
        await getattr(session.triggers, method)(*arguments, **options)


@pytest.mark.parametrize("method", ["switch", "record", "export"])
def test_session_argument_of_wrong_type_is_rejected(session, method):
    with pytest.raises(InputError, match="must be a string"):
        getattr(session, method)(1)


def test_trigger_lookup_by_number_is_rejected(session):
    with pytest.raises(InputError, match="There is no trigger 0"):
        session.triggers.pause(0)


@pytest.mark.parametrize("method", ["each", "rank"])
async def test_table_prompt_of_wrong_type_is_rejected(chat, method):
    with pytest.raises(InputError, match="prompt must be a string, got NoneType"):
        await getattr(chat, method)(["a", "b"], None)


def test_unknown_panel_tab_is_rejected(session):
    with pytest.raises(InputError, match="tab must be one of History, Usage, Triggers, got 'usage'"):
        session.panel(tab="usage")


async def test_failed_run_is_retried_by_its_id_in_the_runs_frame(session, provider):
    provider.enqueue(MockError(400))
    await fire_and_wait(await session.triggers.every("a", "1h", "Hi"))
    assert session.triggers.retry("a", session.triggers.runs().id[0]) == 1
