"""The widget of `%agent panel`, with its History, Usage and Triggers tabs."""

import threading
from collections.abc import Callable

import ipywidgets

from agsdk_notebook.chat.chat import Chat
from agsdk_notebook.markdown import escape
from agsdk_notebook.notebook.display_handle import DisplayHandle
from agsdk_notebook.text import pluralize
from agsdk_notebook.triggers.registry import Triggers
from agsdk_notebook.triggers.trigger import Trigger
from agsdk_notebook.views import static_output, usage_chart, widgets
from agsdk_notebook.views.history_tab import HistoryTab
from agsdk_notebook.views.persistent_output import PersistentOutput
from agsdk_notebook.views.trigger_card import TriggerCard

TAB_TITLES = ("History", "Usage", "Triggers")
_CARDS_PER_PAGE = 10
_RENDER_INTERVAL_SECONDS = 0.25


class Panel:
    def __init__(
        self, get_chat: Callable[[], Chat], triggers: Triggers, tab: str, display_handle: DisplayHandle
    ) -> None:
        """Display the panel with the tab titled `tab` selected, and keep it updated until `close`."""
        self._get_chat = get_chat
        self._triggers = triggers
        self._group = group = widgets.WidgetGroup()
        self._throttled_render = widgets.Throttle(self._render, _RENDER_INTERVAL_SECONDS)
        workspace = get_chat().workspace

        self._history = HistoryTab(workspace.credentials.redact)
        self._history_lock = threading.Lock()
        # Search and pagination run on the thread that receives the message, since a cell may be blocking the loop.
        search_input = group.create_text_input(ipywidgets.Text, on_change=self._search_history, placeholder="Search")
        older_button = group.create_button("‹ Older", on_click_immediate=lambda: self._render_history(pages_back=1))
        newer_button = group.create_button("Newer ›", on_click_immediate=lambda: self._render_history(pages_back=-1))
        self._history_range = group.create_html()
        self._history_rows = group.create_html(typeset_math=True, classes=("ag-history", widgets.RENDERED_HTML_CLASS))
        toolbar = group.create_row(search_input, older_button, newer_button, self._history_range)
        history_tab = group.create_column(toolbar, self._history_rows)

        self._usage_tab = group.create_html()

        #: The listed triggers. One that was removed with its button here stays, so that the other cards do not shift.
        self._triggers_by_name: dict[str, Trigger] = {}
        self._cards: dict[Trigger, TriggerCard] = {}
        self._first_card_index = 0
        previous_button = group.create_button("‹ Previous", lambda: self._change_card_page(-1))
        next_button = group.create_button("Next ›", lambda: self._change_card_page(1))
        self._card_range = group.create_html()
        self._card_pager = group.create_row(previous_button, next_button, self._card_range)
        self._no_triggers_notice = group.create_html("<div class=ag-muted>No triggers. Define one with %trigger.</div>")
        self._triggers_tab = group.create_column()

        tabs = group.create_widget(
            ipywidgets.Tab,
            children=(history_tab, self._usage_tab, self._triggers_tab),
            titles=TAB_TITLES,
            selected_index=TAB_TITLES.index(tab),
        )
        self._render()
        root_widget = group.create_root(tabs, classes=("ag-persistent",))
        self._output = PersistentOutput(display_handle, root_widget, self._render_static)
        self._workspace_callbacks = workspace.callbacks
        self._workspace_callbacks += [self._throttled_render, self._output.throttled_update]

    def close(self) -> None:
        """Close the widgets, leaving a static summary in the cell."""
        self._workspace_callbacks.discard(self._throttled_render)
        self._workspace_callbacks.discard(self._output.throttled_update)
        self._throttled_render.stop()
        self._output.close()
        for card in self._cards.values():
            card.close()
        self._group.close()

    def _search_history(self, query: str) -> None:
        self._history.search_query = query
        self._history.page_offset = 0
        self._render_history()

    def _change_card_page(self, page_delta: int) -> None:
        self._first_card_index += page_delta * _CARDS_PER_PAGE
        self._triggers_by_name = {}  # Drops the removed triggers now, and not at a later render.
        self._render_cards()

    def _render(self) -> None:
        self._render_history()
        chat = self._get_chat()
        self._usage_tab.value = usage_chart.render_usage_html(
            chat.transcript.billed_turns, chat.budget_tracker.trigger_usage
        )
        self._render_cards()

    def _render_history(self, pages_back: int = 0) -> None:
        chat = self._get_chat()
        with self._history_lock:
            self._history.page_offset += pages_back
            range_label, self._history_rows.value = self._history.render_page(chat.transcript)
            self._history_range.value = f"<div class=ag-muted>{escape(chat.name)}: {range_label}</div>"

    def _render_cards(self) -> None:
        current_triggers = {trigger.name: trigger for trigger in self._triggers}
        retained_names = set(current_triggers)
        if current_triggers.items() <= self._triggers_by_name.items():  # A new definition shifts the cards anyway.
            retained_names |= {trigger.name for trigger, card in self._cards.items() if card.has_removed_trigger}
        self._triggers_by_name = {
            name: trigger
            for name, trigger in (self._triggers_by_name | current_triggers).items()
            if name in retained_names
        }
        triggers = list(self._triggers_by_name.values())
        last_page_index = max(len(triggers) - 1, 0) // _CARDS_PER_PAGE
        start = self._first_card_index = min(max(self._first_card_index, 0), last_page_index * _CARDS_PER_PAGE)
        page_triggers = triggers[start : start + _CARDS_PER_PAGE]
        old_cards = self._cards
        self._cards = {
            trigger: old_cards.get(trigger) or TriggerCard(trigger, self._triggers) for trigger in page_triggers
        }
        range_label = f"{start + 1:,} to {start + len(page_triggers):,} of {pluralize(len(triggers), 'trigger')}"
        self._card_range.value = f"<div class=ag-muted>{range_label}</div>"
        card_widgets = [card.widget for card in self._cards.values()] or [self._no_triggers_notice]
        self._triggers_tab.children = [self._card_pager, *card_widgets] if last_page_index else card_widgets
        for trigger in old_cards.keys() - self._cards.keys():
            old_cards[trigger].close()

    def _render_static(self) -> tuple[str, str]:
        """Return the summary for the saved notebook, as HTML and as plain text."""
        chat = self._get_chat()
        turns = chat.transcript.billed_turns
        totals = " · ".join(f"{label} {value}" for label, value in usage_chart.format_usage_totals(turns).items())
        trigger_label = pluralize(len(list(self._triggers)), "trigger")
        timestamp = static_output.format_as_of_time()
        caveats = usage_chart.describe_uncounted_usage(turns, chat.budget_tracker.trigger_usage)
        text = f"Panel for chat {chat.name}: {totals} · {trigger_label} · {timestamp}. {caveats}".strip()
        return f"<p>{escape(text)}</p>", text
