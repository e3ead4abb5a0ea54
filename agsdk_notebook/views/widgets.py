"""Helpers for ipywidgets: `WidgetGroup` creates and closes a view's widgets, and `Throttle` limits its frame rate."""

import asyncio
import contextvars
import functools
import importlib.resources
import logging
import time
from collections.abc import Callable
from typing import Any

import ipywidgets

from agsdk_notebook import markdown
from agsdk_notebook.messages import Json
from agsdk_notebook.notebook import comm_interceptor
from agsdk_notebook.output_buffer import WIDGET_MIME_TYPE

#: The class under which Jupyter styles rendered Markdown.
RENDERED_HTML_CLASS = "jp-RenderedHTMLCommon"
#: The frontend sends a text input's submit event just before its final value, so `on_enter` is delayed by this long.
_SUBMIT_DELAY_SECONDS = 0.25
_DOUBLE_CLICK_INTERVAL_SECONDS = 0.5
#: The frontend's defaults apply to these traits. A widget that referred to a layout or a style would block the messages
#: of a reloading tab for two seconds, while the tab waits for a model that it has not restored yet.
_UNSYNCED_TRAITS = {"layout", "style", "tabbable", "_view_count", "description_allow_html"}
_log = logging.getLogger(__name__)


@functools.cache
def _get_unsynced_instance(widget_class: type) -> Any:
    """Return one closed instance of a layout or style class. By default each widget opens two comms for its own."""
    instance = widget_class(model_id=comm_interceptor.create_comm_id())
    instance.close()
    return instance


@functools.cache
def _get_default_traits(widget_class: Any) -> dict[str, Any]:
    """Return the constructor arguments that all widgets of `widget_class` share."""
    traits = widget_class.class_traits(sync=True)
    instances = {name: _get_unsynced_instance(traits[name].klass) for name in ("layout", "style") if name in traits}
    return instances | {"keys": [name for name in traits if name not in _UNSYNCED_TRAITS]}


def _open_widget(widget_class: Any, classes: tuple[str, ...], **traits: Any) -> Any:
    with comm_interceptor.WIDGET_LOCK:
        model_id = comm_interceptor.create_comm_id()
        widget = widget_class(model_id=model_id, _dom_classes=classes, **_get_default_traits(widget_class), **traits)
        comm_interceptor.open_widgets[model_id] = widget
    return widget


@functools.cache
def _get_stylesheet_widget() -> Any:
    css = (importlib.resources.files(__package__) / "style.css").read_text(encoding="utf-8")
    return _open_widget(ipywidgets.HTML, ("ag-stylesheet",), value=f"<style>{css}</style>{markdown.CODE_BUTTONS_STYLE}")


class WidgetGroup:
    """Creates the widgets of one view, and closes them together."""

    def __init__(self) -> None:
        self._widgets: list[Any] = []
        self._loop = asyncio.get_running_loop()

    def create_widget(self, widget_class: Any, *classes: str, **traits: Any) -> Any:
        """Create a widget with the CSS `classes`. Its `layout` and `style` have no effect."""
        widget = _open_widget(widget_class, classes, **traits)
        self._widgets.append(widget)
        return widget

    def create_html(self, value: str = "", *, typeset_math: bool = False, classes: tuple[str, ...] = ()) -> Any:
        return self.create_widget(ipywidgets.HTMLMath if typeset_math else ipywidgets.HTML, *classes, value=value)

    def create_column(self, *children: Any, classes: tuple[str, ...] = ()) -> Any:
        return self.create_widget(ipywidgets.VBox, *classes, children=children)

    def create_row(self, *children: Any) -> Any:
        return self.create_widget(ipywidgets.HBox, "ag-row", children=children)

    def create_root(self, *children: Any, classes: tuple[str, ...] = ()) -> Any:
        """Create a view's outermost widget, which includes the stylesheet. Saved notebooks refer to `ag-live`."""
        return self.create_column(_get_stylesheet_widget(), *children, classes=("ag-live", *classes))

    def create_button(
        self,
        label: str,
        on_click: Callable[[], object] = lambda: None,
        *,
        on_click_immediate: Callable[[], object] = lambda: None,
        primary: bool = False,
        debounce: bool = False,
    ) -> Any:
        """Create a button that also responds while a cell is running.

        Args:
            label: The button's text.
            on_click: Scheduled on the group's event loop.
            on_click_immediate: Called on the thread that receives the click, even if the loop is blocked.
            primary: Use the primary style.
            debounce: Ignore a click within `_DOUBLE_CLICK_INTERVAL_SECONDS` of the button's creation or last click,
                since that click was probably aimed at whatever the button replaced.
        """
        enabled_at = time.monotonic() + _DOUBLE_CLICK_INTERVAL_SECONDS

        def handle_click(_: object) -> None:
            nonlocal enabled_at
            if debounce and time.monotonic() < enabled_at:
                return
            enabled_at = time.monotonic() + _DOUBLE_CLICK_INTERVAL_SECONDS
            self._call_soon(on_click)
            on_click_immediate()

        classes = ("ag-debounced",) if debounce else ()
        button = self.create_widget(
            ipywidgets.Button, *classes, description=label, button_style="primary" if primary else ""
        )
        button.on_click(handle_click)
        comm_interceptor.register_comm_handler(button.model_id, handle_click)
        return button

    def create_text_input(
        self,
        widget_class: Any,
        on_enter: Callable[[], object] = lambda: None,
        *,
        on_change: Callable[[str], object] | None = None,
        **traits: Any,
    ) -> Any:
        """Create a text input whose value is also updated while a cell is running.

        `on_enter` is scheduled on the group's event loop. `on_change` is called on the thread that receives the change.
        """

        def handle_message(message: Json) -> None:
            if "state" in message:
                text_input.set_state(message["state"])
            else:
                self._call_soon(lambda: self._loop.call_later(_SUBMIT_DELAY_SECONDS, on_enter))

        text_input = self.create_widget(widget_class, continuous_update=bool(on_change), **traits)
        if on_change:
            text_input.observe(lambda change: on_change(change.new), "value")
        comm_interceptor.register_comm_handler(text_input.model_id, handle_message)
        return text_input

    def _call_soon(self, callback: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(callback, context=contextvars.Context())

    def close(self) -> None:
        with comm_interceptor.WIDGET_LOCK:  # The state of a container with a closed child cannot be serialized.
            while self._widgets:
                widget = self._widgets.pop()
                comm_interceptor.unregister_comm_handler(widget.model_id)
                del comm_interceptor.open_widgets[widget.model_id]
                widget.close()


def build_widget_bundle(widget: Any, fallback_text: str) -> dict[str, Any]:
    """Build the MIME bundle of `widget`. ipywidgets' own bundle would compute the repr of every descendant."""
    return {
        WIDGET_MIME_TYPE: {"version_major": 2, "version_minor": 0, "model_id": widget.model_id},
        "text/plain": fallback_text,
    }


class Throttle:
    """A callable that schedules `callback`: without delay the first time, then at most once per `interval_seconds`."""

    def __init__(
        self, callback: Callable[[], None], interval_seconds: float, *, use_calling_loop: bool = False
    ) -> None:
        """Bind to the running event loop.

        With `use_calling_loop`, a call from another loop, such as the triggers' background loop, schedules `callback`
        on that loop, since the kernel's may be blocked.
        """
        self.interval_seconds = interval_seconds
        self._callback: Callable[[], None] | None = callback
        self._use_calling_loop = use_calling_loop
        self._default_loop = asyncio.get_running_loop()
        #: The loops on which `callback` is already scheduled.
        self._scheduled_loops: set[asyncio.AbstractEventLoop] = set()
        self._last_run_at = 0.0

    def __call__(self) -> None:
        calling_loop = asyncio._get_running_loop()
        loop = calling_loop if calling_loop and self._use_calling_loop else self._default_loop
        if loop in self._scheduled_loops:
            return
        self._scheduled_loops.add(loop)
        delay_seconds = max(self._last_run_at + self.interval_seconds - time.monotonic(), 0)
        # In the caller's context, a render that a tool triggers would be captured as the tool's output.
        context = contextvars.Context()
        if loop is calling_loop:
            loop.call_later(delay_seconds, self._run_callback, loop, context=context)
        else:
            loop.call_soon_threadsafe(loop.call_later, delay_seconds, self._run_callback, loop, context=context)

    def reset(self) -> None:
        """Let the next call schedule `callback` without delay."""
        self._last_run_at = 0.0
        self._scheduled_loops.clear()

    def stop(self) -> None:
        """Disable `callback` permanently, including runs that are already scheduled."""
        self._callback = None

    def _run_callback(self, loop: asyncio.AbstractEventLoop) -> None:
        self._scheduled_loops.discard(loop)
        self._last_run_at = time.monotonic()
        if self._callback:
            try:
                self._callback()
            except Exception:  # The event loop would print the traceback into whichever cell is running.
                _log.exception("Rendering a widget failed.")
