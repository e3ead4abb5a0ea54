"""Sessions that poll the batch APIs without delay."""

import pytest

from tests.support.batch_jobs import use_short_batch_delays
from tests.support.batches import BATCH_MODELS


@pytest.fixture(params=["chat", "messages", "gemini"])
def service(request, provider, monkeypatch):
    monkeypatch.setenv("AGSDK_MODEL", BATCH_MODELS[request.param])
    return request.param


@pytest.fixture
def open_session(open_session):
    def start(**limits):
        session = open_session()
        use_short_batch_delays(session.workspace, **limits)
        return session

    return start
