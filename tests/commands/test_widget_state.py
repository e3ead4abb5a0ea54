"""The widget state in the notebooks that `freeze` and `run_notebook` write."""

import json
from pathlib import Path

import ipywidgets.embed
import nbformat
import pytest

from agsdk_notebook.commands.freeze import freeze
from agsdk_notebook.commands.run import run_notebook
from agsdk_notebook.views import widgets

STATE_MIME = "application/vnd.jupyter.widget-state+json"


@pytest.mark.parametrize("command", ["freeze", pytest.param("run", marks=pytest.mark.kernel)])
async def test_written_notebook_keeps_only_user_widget_state(command):
    user_widget = ipywidgets.VBox([ipywidgets.IntSlider(7)])
    user_widget.add_class("ag-grid")
    expected = ipywidgets.embed.dependency_state(user_widget)
    group = widgets.WidgetGroup()
    package_widgets = [group.create_root(group.create_html("an answer")), group.create_html("a detached form")]
    script = {"model_name": "AnyModel", "state": {"_anywidget_id": "agsdk_notebook.page.js"}}
    models = expected | ipywidgets.embed.dependency_state(package_widgets) | {"script": script}
    group.close()
    metadata = {"widgets": {STATE_MIME: {"version_major": 2, "version_minor": 0, "state": models}}}
    Path("in.ipynb").write_text(json.dumps(nbformat.v4.new_notebook(metadata=metadata)))

    if command == "freeze":
        freeze("in.ipynb", "out.ipynb")
    else:
        await run_notebook("in.ipynb", "out.ipynb")

    saved = json.loads(Path("out.ipynb").read_text())["metadata"]["widgets"][STATE_MIME]
    assert saved == {"version_major": 2, "version_minor": 0, "state": json.loads(json.dumps(expected))}
