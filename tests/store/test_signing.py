"""The per-user signing key, and the signature on a stored conversation's base URL."""

import os
import stat
from pathlib import Path

import pytest

from agsdk_notebook import InputError
from agsdk_notebook.store import signing
from tests.support.users import switch_user


def test_signing_key_persists_in_an_owner_only_file_in_the_jupyter_data_directory():
    signature = signing.Signer().sign("value")
    key_path = Path(os.environ["JUPYTER_DATA_DIR"], signing.KEY_FILE_NAME)
    assert stat.S_IMODE(key_path.stat().st_mode) == 0o600
    signing._load_key.cache_clear()
    assert signing.Signer().verify(signature, "value")


def test_signature_is_valid_for_one_process_if_the_key_cannot_be_written(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(Path("file/data").absolute()))
    signature = signing.Signer().sign("value")
    assert signing.Signer().verify(signature, "value")
    signing._load_key.cache_clear()
    assert not signing.Signer().verify(signature, "value")


@pytest.fixture
async def stored_base_url(open_session, provider, monkeypatch):
    """Store a conversation whose model has a base URL, as the user `author`, and return that URL."""
    switch_user(monkeypatch, "author")
    session = open_session()
    monkeypatch.setenv("OPENAI_API_KEY", "key-of-the-gateway")
    base_url = f"{provider.url}/gateway/v1"
    session.current_chat.use("openai/private", base_url=base_url, key_env="OPENAI_API_KEY")
    await session.current_chat.ask("Hello")
    await session.close()
    return base_url


async def test_resume_restores_a_signed_base_url(stored_base_url, open_session):
    assert (await open_session().resume()).model.base_url == stored_base_url


async def test_resume_rejects_an_unsigned_base_url_until_a_model_is_chosen(stored_base_url, open_session, monkeypatch):
    switch_user(monkeypatch, "reader")
    session = open_session()
    with pytest.raises(InputError, match=f"use openai/private --base-url {stored_base_url} --key-env OPENAI_API_KEY"):
        await session.resume()
    session.current_chat.use("openai/gpt-4o")
    chat = await session.resume()
    assert chat.model.base_url is None
    assert chat.conversation.turn_count == 1
