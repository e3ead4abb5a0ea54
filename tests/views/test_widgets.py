"""Text inputs created by `WidgetGroup`."""

import asyncio

import ipywidgets

from agsdk_notebook.notebook import comm_interceptor
from agsdk_notebook.views import widgets


async def test_text_input_submits_value_that_arrives_after_submit_event(monkeypatch, advance_loop_clock):
    handlers_by_comm_id = {}
    submitted_values = []
    monkeypatch.setattr(comm_interceptor, "register_comm_handler", handlers_by_comm_id.__setitem__)
    monkeypatch.setattr(widgets, "_SUBMIT_DELAY_SECONDS", 600)
    group = widgets.WidgetGroup()
    text_input = group.create_text_input(ipywidgets.Text, lambda: submitted_values.append(text_input.value))
    handle_message = handlers_by_comm_id[text_input.model_id]

    # On Enter, the frontend sends the submit event first and the input's value second.
    handle_message({"method": "custom", "content": {"event": "submit"}})
    await asyncio.sleep(0)
    await advance_loop_clock(1)
    handle_message({"method": "update", "state": {"value": "Not that"}})
    await advance_loop_clock(600)
    group.close()

    assert submitted_values == ["Not that"]
