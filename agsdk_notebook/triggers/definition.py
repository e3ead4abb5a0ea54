"""A trigger's validated configuration, and the resolution of its prompt's placeholders from an event."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from agsdk_notebook.arguments import check_types
from agsdk_notebook.budget import SpendingLimit
from agsdk_notebook.chat.chat import Chat
from agsdk_notebook.errors import InputError, TooLongError, suggest_name
from agsdk_notebook.messages import Json
from agsdk_notebook.providers import model_parser, prices
from agsdk_notebook.providers.structured_output import OutputSchema
from agsdk_notebook.redaction import RedactFunction
from agsdk_notebook.template import Placeholder, Template
from agsdk_notebook.triggers import notify_targets
from agsdk_notebook.triggers.alerts import AlertSchema
from agsdk_notebook.triggers.sources.base import EventSource
from agsdk_notebook.triggers.timing import TriggerTiming
from agsdk_notebook.turn import Turn
from agsdk_notebook.values.describe import ValueDescription
from agsdk_notebook.values.prompt import describe_data

DEFAULT_DAILY_TOKEN_BUDGET = 1_000_000
MAX_PROMPT_CHARACTERS = 200_000
#: Also the key under which a stored event holds the result of `--call`.
RESULT_PLACEHOLDER_NAME = "result"


@dataclass
class TriggerDefinition:
    """A trigger's options. The constructor raises InputError for an invalid one, before any trigger is replaced."""

    name: str
    source: EventSource
    prompt: str
    #: The chat that provides the model, instructions and tools of each run.
    chat: Chat
    timing: TriggerTiming
    fresh: bool = False
    model: str | None = None
    allow: Sequence[str] = ()
    on_reply: Callable[[Turn], Any] | None = None
    while_busy: bool = False
    budget: int | str = DEFAULT_DAILY_TOKEN_BUDGET
    call: Callable[..., object] | None = None
    schema: object = None
    notify: Sequence[str] = ()
    alert_if: str | None = None
    #: True if runs are added to `chat`. Otherwise runs that are not fresh are added to `dedicated_chat`.
    uses_shared_chat: bool = False
    dedicated_chat: Chat | None = None
    #: The path of the trigger file, if the trigger was loaded from one.
    file: str | None = None
    #: The file's entry with the load options, compared on reload to detect a change.
    entry: object = field(default=None, repr=False)
    config_warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_types({"name": self.name, "prompt": self.prompt, "alert_if": self.alert_if}, type(self).__annotations__)
        credentials = self.chat.workspace.credentials
        redacted_name = credentials.get_redactor()(self.name)
        if redacted_name != self.name:
            raise InputError(
                f"The trigger name {redacted_name!r} contains a secret, and names are stored and displayed. "
                "Choose another name."
            )
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name) or self.name == "cell":
            raise InputError(
                f"A trigger name must be 1 to 64 letters, digits, _ or -, and not `cell`, got {self.name!r}."
            )
        if not self.prompt.strip():
            raise InputError("The prompt is empty. Put it in quotes on the line, or in the body of %%trigger.")
        self.daily_limit = replace(SpendingLimit.parse(self.budget, periods=["day"]), period=None)
        if not self.daily_limit.amount:
            raise InputError(f"--budget (budget=) must be a positive number of tokens or dollars, got {self.budget!r}.")
        if self.on_reply is not None and not callable(self.on_reply):
            raise InputError(
                f"--on-reply (on_reply=) must be a function that takes a Turn, got {type(self.on_reply).__name__}."
            )

        self.allow = _to_list(self.allow)
        if not all(isinstance(name, str) for name in self.allow):
            raise InputError("allow= takes the names of tools. Pass each function to `tools.add`, and its name here.")
        if self.while_busy and (self.allow or self.source.kind == "sdk"):
            raise InputError(
                "--while-busy (while_busy=) runs on a background thread, so it cannot be combined with "
                "--allow (allow=) or an SDK trigger. Remove --while-busy."
            )
        model = model_parser.resolve_model_override(self.chat.model, self.model)
        if self.daily_limit.is_dollars:
            prices.require_price(model)
        if self.while_busy:
            model.require_builtin_client("--while-busy")
        self.fresh = self.fresh or self.while_busy or self.source.is_untrusted or self.file is not None
        notebook_tools = self.chat.tools.filter_notebook_tools(self.allow)
        if self.source.is_untrusted and notebook_tools:
            raise InputError(
                f"A {self.source.kind} trigger receives untrusted input, so --allow (allow=) cannot include "
                f"{min(notebook_tools)}. Allow a single-purpose function instead."
            )
        self.chat.tools.get_trigger_permissions(self.allow, is_fresh=self.fresh)  # Validates `allow`.

        if self.call is not None:
            self.call_takes_event = not _accepts_arguments(self.call)
            if self.call_takes_event and not _accepts_arguments(self.call, {}):
                raise InputError("--call (call=) must be a function that takes no arguments, or only the event.")
        self.template = Template(self.prompt, expand_in_code=True)
        self.template.reject_malformed(self.source.placeholder_names, [RESULT_PLACEHOLDER_NAME] if self.call else [])
        self._classify_placeholders()
        if self.call and not self.result_placeholders:
            raise InputError("The prompt does not use the result of --call (call=). Add {{result}} to the prompt.")

        self.value_schema = None if self.schema is None else OutputSchema(self.schema)
        if self.alert_if:
            self.alert_if = self.alert_if.strip()
        if self.alert_if == "":
            raise InputError("--alert-if (alert_if=) is empty. Put the condition in quotes.")
        #: The schema that is sent to the model.
        self.response_schema = AlertSchema(self.alert_if, self.value_schema) if self.alert_if else self.value_schema

        targets = _to_list(self.notify)
        normalized = (notify_targets.normalize_target(target, credentials, self.variables) for target in targets)
        self.notify = list(dict.fromkeys(normalized))

    def _classify_placeholders(self) -> None:
        """Group the prompt's placeholders by their origin: the result of `--call`, the event or a variable."""
        placeholders = self.template.placeholders
        self.result_placeholders = [
            placeholder for placeholder in placeholders if self.call and placeholder.name == RESULT_PLACEHOLDER_NAME
        ]
        remaining = [
            placeholder
            for placeholder in placeholders
            if placeholder not in self.result_placeholders and placeholder.name not in self.source.attachment_names
        ]
        self._event_placeholders = [
            placeholder
            for placeholder in remaining
            if placeholder.name in self.source.placeholder_names or self.variables is None
        ]
        self.variable_placeholders = [
            placeholder for placeholder in remaining if placeholder not in self._event_placeholders
        ]
        for placeholder in placeholders:
            if placeholder.name in self.source.attachment_names and placeholder.path:
                raise InputError(
                    f"{placeholder}: {placeholder.name} has no fields or items. "
                    "For a file's path, use {{changes.0.path}}."
                )

    @property
    def variables(self) -> Mapping[str, Any] | None:
        """The notebook's variables. None for a trigger from a file, which may not read them."""
        return None if self.file else self.chat.variables

    @property
    def requires_signed_events(self) -> bool:
        """True if an event can cause more than a model request: code to run, or a file or a message to be read."""
        can_run_code = self.allow or self.call or self.on_reply or not self.fresh
        return bool(can_run_code or self.source.has_resource_references)

    def create_fresh_chat(self) -> Chat:
        """Create a chat for one run. If `allow` names tools, it inherits the hooks and policies of `self.chat`."""
        chat = self.chat.create_empty_copy("")
        chat.config = self.chat.config.copy_without_tools(keep_guards=bool(self.allow))
        chat.transcript.history = None
        chat.budget = None  # `daily_limit` applies instead.
        return chat

    def collect_warnings(self) -> list[str]:
        """Return `config_warnings`, and a warning for each placeholder that cannot be resolved."""
        warnings = list(self.config_warnings)
        for placeholder in self._event_placeholders:
            if not self.source.supports_placeholder(placeholder):
                suggestion = suggest_name(placeholder.name, set(self.source.placeholder_names) - {placeholder.name})
                warnings.append(f"{placeholder} will always be empty.{suggestion}")
        for placeholder in self.variable_placeholders:
            try:
                placeholder.resolve(self.variables or {})
            except InputError as error:
                warnings.append(f"{error} Events are queued until it is defined.")
        return warnings

    def find_missing_placeholders(self, event: Json) -> list[Placeholder]:
        """Return the event placeholders whose path does not exist in `event`."""
        event_fields = {name: event.get(name) for name in self.source.placeholder_names}
        return [
            placeholder
            for placeholder in self._event_placeholders
            if placeholder.resolve_in_event(event_fields, default=...) is ...
        ]

    def resolve_event_placeholders(self, event: Json, redact: RedactFunction) -> dict[Placeholder, ValueDescription]:
        """Return the value of each event placeholder. Raise TooLongError above MAX_PROMPT_CHARACTERS."""
        event_fields = {name: event.get(name) for name in self.source.placeholder_names}
        values = {
            placeholder: describe_data(placeholder.resolve_in_event(event_fields), redact)
            for placeholder in self._event_placeholders
        }
        length = 0
        for segment in self.template.segments:
            if isinstance(segment, str):
                length += len(segment)
            elif segment in values:
                length += len(values[segment].text)
        if length > MAX_PROMPT_CHARACTERS:
            # This message is the body of a webhook's 413 response: do not reword it.
            raise TooLongError(f"The prompt would have {length:,} characters; the limit is {MAX_PROMPT_CHARACTERS:,}.")
        return values


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _accepts_arguments(function: Any, *arguments: object) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True
