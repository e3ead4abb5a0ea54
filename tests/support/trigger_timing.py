"""The delays of triggers in tests."""

import pytest

from agsdk_notebook.retry import Backoff
from agsdk_notebook.triggers.timing import TriggerTiming

SHORT_TIMING = TriggerTiming(
    probe_backoff=Backoff((0.02,)),
    delivery_backoff=Backoff((0.02,)),
    store_retry_seconds=0.05,
    clock_poll_seconds=0.01,
    file_poll_seconds=0.02,
    debounce_seconds=0.2,
)
#: Gives a kernel's session a trigger registry with short backoff delays. Run it before defining a trigger.
SHORT_TIMING_CODE = f"""from agsdk_notebook import session
from agsdk_notebook.retry import Backoff
from agsdk_notebook.triggers.registry import Triggers
from agsdk_notebook.triggers.timing import TriggerTiming
session().triggers = Triggers(session().workspace, session().get_chat, session().chats, {SHORT_TIMING!r})
"""


def override_timing(**fields):
    """Return a mark that sets `fields` of the `TriggerTiming` in a test's sessions."""
    return pytest.mark.parametrize("timing_overrides", [pytest.param(fields, id=pytest.HIDDEN_PARAM)])
