"""The work that is cached on the messages of earlier turns."""

import json

from agsdk_notebook.providers.replay import keys


async def test_replay_key_of_an_earlier_message_is_not_recomputed(chat, monkeypatch):
    for prompt in ("First", "Second", "Third"):
        await chat.ask(prompt)
    hashed_texts = []
    get_part_key = keys.get_part_key

    def record_part_key(part):
        hashed_texts.append(part.text)
        return get_part_key(part)

    monkeypatch.setattr(keys, "get_part_key", record_part_key)
    await chat.ask("Fourth")
    assert "Fourth" in hashed_texts
    assert "First" not in hashed_texts


async def test_secret_that_becomes_known_later_is_redacted_from_earlier_turns(chat, provider, monkeypatch):
    secret = "q7Zp2Lx9Vb4Nc8Rt1Hs6Kd3W"
    await chat.ask(f"The code is {secret}")
    await chat.ask("Second")
    assert secret in json.dumps(provider.requests[-1].body)
    monkeypatch.setenv("SERVICE_API_KEY", secret)
    await chat.ask("Third")
    assert secret not in json.dumps(provider.requests[-1].body)
