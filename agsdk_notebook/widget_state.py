"""The widget state that Jupyter saves in a notebook's `metadata.widgets`."""

import json
import re
from collections import defaultdict

from agsdk_notebook.messages import Json

_STATE_MIME_TYPE = "application/vnd.jupyter.widget-state+json"
_MODEL_REFERENCE = re.compile(r'"IPY_MODEL_([^"]+)"')
#: The CSS class of the root of each of this package's views.
_ROOT_CLASS = "ag-live"
#: Starts the id of each of this package's widgets.
MODEL_ID_PREFIX = "agsdk"


def remove_package_widgets(metadata: Json) -> Json:
    """Return the notebook's `metadata` without this package's widget models. State in another format is kept."""
    match metadata:
        case {"widgets": {"application/vnd.jupyter.widget-state+json": {"state": dict(models)} as saved_state}}:
            package_ids = _find_package_model_ids(models)
        case _:
            return metadata
    user_models = {model_id: model for model_id, model in models.items() if model_id not in package_ids}
    widgets = metadata["widgets"] | {_STATE_MIME_TYPE: {**saved_state, "state": user_models}}
    if not user_models:
        del widgets[_STATE_MIME_TYPE]
    if not widgets:
        return {name: value for name, value in metadata.items() if name != "widgets"}
    return metadata | {"widgets": widgets}


def _find_package_model_ids(models: Json) -> set[str]:
    """Return the ids of this package's root models, and of every model that references connect to them."""
    neighbors: dict[str, set[str]] = defaultdict(set)
    for model_id, model in models.items():
        for referenced_id in _MODEL_REFERENCE.findall(json.dumps(model)):
            neighbors[model_id].add(referenced_id)
            neighbors[referenced_id].add(model_id)
    package_ids: set[str] = set()
    frontier = {
        model_id
        for model_id, model in models.items()
        if model_id.startswith(MODEL_ID_PREFIX) or _is_package_root(model)
    }
    while frontier:
        package_ids |= frontier
        frontier = {neighbor for model_id in frontier for neighbor in neighbors[model_id]} - package_ids
    return package_ids


def _is_package_root(model: object) -> bool:
    """Return whether `model` is a script, the stylesheet or a view's root. Release 0.2.0 has no `MODEL_ID_PREFIX`."""
    match model:
        case {"state": {"_anywidget_id": str(script_name)}}:
            return script_name.startswith("agsdk_notebook.")
        case {"state": {"value": str(html)}} if html.startswith("<style>"):
            return f".{_ROOT_CLASS}" in html
        case {"state": {"_dom_classes": list(css_classes)}}:
            return _ROOT_CLASS in css_classes
    return False
