"""The `reaction` event source, against a mock Slack server."""

import re

import pytest

from agsdk_notebook import InputError, TriggerError
from tests.support.slack import APP_TOKEN, BOT_TOKEN, MockSlack
from tests.support.waiting import wait_until_async

PROMPT = "{{message.text}}|{{message.user}}|{{channel.id}}|{{reaction}}"


@pytest.fixture(autouse=True)
def slack(isolated_environment, monkeypatch):
    server = MockSlack()
    monkeypatch.setenv("SLACK_APP_TOKEN", APP_TOKEN)
    monkeypatch.setenv("SLACK_BOT_TOKEN", BOT_TOKEN)
    monkeypatch.setenv("SLACK_API_URL", f"{server.url}/api")
    yield server
    server.close()


@pytest.fixture
def define_reaction(slack, session):
    """Return a coroutine function that defines a reaction trigger and waits for its socket."""

    async def define(name="summary", emoji=":robot_face:", **options):
        trigger = await session.triggers.reaction(name, emoji, PROMPT, **options)
        await wait_until_async(lambda: slack.sockets)
        return trigger

    return define


async def test_only_matching_reactions_run_once_and_reply_in_thread(slack, session, define_reaction):
    await define_reaction(channel="C1")
    await define_reaction("likes", "thumbsup")
    envelope_ids = {
        # Ignored: another emoji, another channel, and the bot's own reaction.
        slack.send_reaction("eyes"),
        slack.send_reaction("robot_face", channel="C2"),
        slack.send_reaction("robot_face", user="UBOT"),
        # One event that is delivered twice.
        slack.send_reaction("robot_face", ts="2.0", event_id="duplicate"),
        slack.send_reaction("robot_face", ts="2.0", event_id="duplicate"),
        # An alias of thumbsup, with a skin tone.
        slack.send_reaction("+1::skin-tone-3", channel="C2", ts="1.0"),
    }
    await wait_until_async(
        lambda: set(slack.acknowledged_envelope_ids) == envelope_ids and len(slack.posted_messages) == 2
    )
    replies = [(post["channel"], post["thread_ts"], post["markdown_text"]) for post in slack.posted_messages]
    assert sorted(replies) == [
        ("C1", "1.0", "re: In the thread|U2|C1|robot_face"),
        ("C2", "1.0", "re: Parent & more|U1|C2|+1::skin-tone-3"),
    ]
    assert len(session.triggers.runs()) == 2


async def test_reaction_triggers_share_one_socket(slack, define_reaction):
    await define_reaction(channel="C1")
    await define_reaction("likes", "thumbsup")
    slack.send_reaction("thumbsup")
    await wait_until_async(lambda: slack.posted_messages)
    assert len(slack.sockets) == 1


async def test_long_reply_is_split_into_markdown_messages_with_mentions_escaped(slack, provider, define_reaction):
    await define_reaction()
    reply = "**Bold** <!channel> <@U1> @here\n" + "x" * 13_000
    provider.enqueue(reply)
    slack.send_reaction("robot_face")
    await wait_until_async(lambda: len(slack.posted_messages) == 3)
    posted_text = "".join(post["markdown_text"] for post in slack.posted_messages)
    assert posted_text.replace("\N{ZERO WIDTH SPACE}", "") == reply
    assert not re.search(r"<[!@]|@\w", posted_text)
    assert slack.posted_messages[0]["link_names"] is False
    assert slack.posted_messages[0]["thread_ts"] == "3.0"


async def test_reaction_is_received_after_reconnect(slack, define_reaction):
    await define_reaction()
    slack.request_reconnect()
    await wait_until_async(lambda: len(slack.sockets) == 2)
    slack.send_reaction("robot_face")
    await wait_until_async(lambda: len(slack.posted_messages) == 1)


async def test_rejected_reply_is_posted_later_without_new_model_request(slack, session, provider, define_reaction):
    trigger = await define_reaction()
    slack.post_errors = ["ratelimited", *["not_in_channel"] * 10_000]
    slack.send_reaction("robot_face")
    await wait_until_async(lambda: "Invite the bot" in (trigger.last_error or ""))
    assert session.triggers.runs().status.tolist() == ["undelivered"]

    slack.post_errors = []
    await wait_until_async(lambda: session.triggers.runs().status[0] == "done")
    assert session.triggers.runs().delivered[0] == "slack:C1/3.0"
    assert len(slack.posted_messages) == 1
    assert len(provider.requests) == 1
    assert trigger.last_error is None


@pytest.mark.parametrize("variable_name", ["SLACK_APP_TOKEN", "SLACK_BOT_TOKEN"])
async def test_invalid_token_error_names_variable(define_reaction, monkeypatch, variable_name):
    monkeypatch.setenv(variable_name, "wrong")
    with pytest.raises(TriggerError, match=f"{variable_name}: invalid_auth"):
        await define_reaction()


@pytest.mark.parametrize("variable_name", ["SLACK_APP_TOKEN", "SLACK_BOT_TOKEN"])
async def test_missing_token_error_names_variable(define_reaction, monkeypatch, variable_name):
    monkeypatch.delenv(variable_name)
    with pytest.raises(TriggerError, match=f"{variable_name} is not set"):
        await define_reaction()


async def test_missing_scopes_are_listed_and_definition_succeeds_once_granted(slack, define_reaction):
    required_scopes = slack.scopes
    slack.scopes = "chat:write"
    with pytest.raises(TriggerError, match="lacks reactions:read, channels:history"):
        await define_reaction()
    slack.scopes = required_scopes
    assert (await define_reaction()).state == "active"


@pytest.mark.parametrize("channel", ["C2", None])
async def test_same_emoji_is_rejected_only_in_overlapping_channels(define_reaction, channel):
    await define_reaction(channel=["C1", "C2"])
    await define_reaction("disjoint", channel="C3")
    with pytest.raises(InputError, match="both use :robot_face:"):
        await define_reaction("overlapping", channel=channel)
