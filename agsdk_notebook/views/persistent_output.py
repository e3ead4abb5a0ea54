"""A widget that stays live after its cell has ended, paired with a static output for the saved notebook."""

import threading
from collections.abc import Callable
from typing import Any

from agsdk_notebook.notebook.display_handle import DisplayHandle, create_display_data
from agsdk_notebook.views import static_output, widgets

_UPDATE_INTERVAL_SECONDS = 3


class PersistentOutput:
    def __init__(
        self, display_handle: DisplayHandle, root_widget: Any, render_static: Callable[[], tuple[str, str]]
    ) -> None:
        """Display `root_widget`. `render_static` returns the Markdown and plain text to show without a kernel."""
        self._display_handle = display_handle
        self._render_static = render_static
        self._widget_outputs = [create_display_data(widgets.build_widget_bundle(root_widget, ""), "widget")]
        self._lock = threading.Lock()
        self.throttled_update = widgets.Throttle(self.update, _UPDATE_INTERVAL_SECONDS, use_calling_loop=True)
        self.update()

    def update(self) -> None:
        markup, text = self._render_static()
        data = {"text/markdown": f"{static_output.WIDGET_FALLBACK_HTML}\n\n{markup}", "text/plain": text}
        with self._lock:
            self._display_handle.update([create_display_data(data, "card"), *self._widget_outputs])

    def close(self) -> None:
        """Remove the widget from the cell, and update the static output one last time."""
        self.throttled_update.stop()
        self._widget_outputs = []
        self.update()
