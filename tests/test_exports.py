"""The names that the top-level package exports."""

import agsdk_notebook


def test_dir_lists_exactly_the_public_names():
    assert dir(agsdk_notebook) == [
        *("AgentError", "BudgetError", "Chat", "InputError", "ModelError", "NotRecordedError", "OmissionWarning"),
        *("PageError", "Quote", "StoppedError", "StoreError", "TriggerError", "Turn", "compare", "current"),
        *("estimate_shares", "evaluate", "freeze", "history_frame"),
        *("run_notebook", "run_sync", "sdk_models", "session", "set_key", "show", "usage_frame"),
    ]


def test_every_exported_name_resolves():
    assert all(getattr(agsdk_notebook, name) for name in dir(agsdk_notebook))
