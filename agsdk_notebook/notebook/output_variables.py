"""The `-o` variables. A run discards the previous answer, unless it fails before sending a request."""

import contextlib
import dataclasses
import keyword
import re

import pydantic
import pydantic_core
from IPython.core.interactiveshell import InteractiveShell

from agsdk_notebook.agent.run import Run
from agsdk_notebook.codegen import is_literal
from agsdk_notebook.errors import InputError
from agsdk_notebook.providers.structured_output import OutputSchema
from agsdk_notebook.turn import Turn


@dataclasses.dataclass(frozen=True)
class _Binding:
    """A variable's value, and whether `-o` assigned it, as opposed to the user's code."""

    value: object
    is_answer: bool = True


def validate_variable_name(name: str) -> None:
    """Raise `InputError` unless `name`, the value of `-o`, is an identifier."""
    if not name.isidentifier() or keyword.iskeyword(name):
        raise InputError(f"-o must be a Python variable name, got {name!r}. Use letters, digits and _.")


class OutputVariables:
    """The state of a kernel's `-o` variables, by name."""

    def __init__(self, shell: InteractiveShell) -> None:
        self.variables = shell.user_ns
        #: The value that `-o` last assigned.
        self.assigned: dict[str, object] = {}
        #: The unfinished runs, oldest first. Only the newest assigns the variable.
        self.active: dict[str, list[OutputVariable]] = {}
        #: What to restore if all the unfinished runs fail before sending a request.
        self.backups: dict[str, _Binding | None] = {}
        shell.events.register("post_run_cell", self._release_reassigned)

    def get_binding(self, name: str) -> _Binding | None:
        """Return the current binding of `name`, or None if it is undefined."""
        if name not in self.variables:
            return None
        value = self.variables[name]
        return _Binding(value, is_answer=name in self.assigned and self.assigned[name] is value)

    def set_binding(self, name: str, binding: _Binding | None) -> None:
        """Assign the variable `name`, or delete it if `binding` is None."""
        self.assigned.pop(name, None)
        if binding is None:
            self.variables.pop(name, None)
            return
        self.variables[name] = binding.value
        if binding.is_answer:
            self.assigned[name] = binding.value

    def _release_reassigned(self, result: object) -> None:
        """Release the answers whose variables the user has reassigned or deleted."""
        self.assigned = {name: value for name, value in self.assigned.items() if self.variables.get(name) is value}


class OutputVariable:
    """The `-o` variable of one run. Nothing changes until `bind_run`."""

    def __init__(self, registry: OutputVariables, name: str, references: str) -> None:
        """Raise `InputError` unless `name` is an identifier. `references` is the text with the cell's `{{…}}`."""
        validate_variable_name(name)
        self._registry = registry
        self._name = name
        self._is_input = bool(re.search(rf"\{{\{{\s*{name}\b", references))
        #: The variable's binding while the run is unfinished.
        self._interim: _Binding | None = None

    def bind_run(self, run: Run, *, typed: bool, schema_name: str | None, schema: object) -> None:
        """Assign the turn of `run` now or, if `typed`, its value when it ends.

        During a typed run a previous answer is removed from the namespace, unless the prompt references it. A value
        that the user assigned stays.
        """
        registry = self._registry
        name = self._name
        current = registry.get_binding(name)
        if name not in registry.active or (current and not current.is_answer):
            registry.backups[name] = current
        registry.active.setdefault(name, []).append(self)
        if not typed:
            self._interim = _Binding(run.turn)
        elif current and (self._is_input or not current.is_answer):
            self._interim = current
        registry.set_binding(name, self._interim)

        def record_assignment() -> None:
            run.turn.output_variable = name
            run.turn.assignment_code = _build_assignment_code(name, run.turn, schema_name, schema)

        run.on_end.append(record_assignment)
        run.on_end.append(lambda: self._finish_run(run, typed=typed))

    def _finish_run(self, run: Run, *, typed: bool) -> None:
        """Assign the result of `run`, or restore the previous value if it failed before sending anything."""
        registry = self._registry
        name = self._name
        active = registry.active.get(name, [])
        if self not in active:  # A newer run has finished.
            return
        is_newest = self is active[-1]
        result = self._get_result(run.turn, typed=typed)
        failed_before_request = run.error is not None and not run.has_sent_request
        if failed_before_request and (len(active) > 1 or registry.backups[name]):
            result = None
            active.remove(self)
            fallback = active[-1]._interim if active else registry.backups[name]
        else:
            del active[: active.index(self) + 1]
            fallback = self._interim
            registry.backups[name] = result or fallback
        if not active:
            del registry.active[name]
            del registry.backups[name]
        if not is_newest:
            return
        current = registry.get_binding(name)
        is_reassigned = not _has_same_value(current, self._interim)
        if result and typed:
            registry.set_binding(name, result)
        elif not is_reassigned:
            registry.set_binding(name, fallback)
        if not result and name in registry.variables:
            run.turn.add_note(f"{name} is unchanged: this run produced no value for it.")

    def _get_result(self, turn: Turn, *, typed: bool) -> _Binding | None:
        """Return what the ended `turn` has to assign: itself, its value, a table's completed rows, or None."""
        if not typed:
            return _Binding(turn)
        has_rows = not turn.is_in_conversation and turn.row_progress and turn.row_progress[0] and not self._is_input
        return _Binding(turn.value) if turn.status == "done" or (has_rows and turn.value is not None) else None


def _has_same_value(first: _Binding | None, second: _Binding | None) -> bool:
    """Compare by identity, since `==` on a DataFrame is elementwise."""
    if first is None or second is None:
        return first is second
    return first.value is second.value


def _build_assignment_code(name: str, turn: Turn, schema_name: str | None, schema: object) -> str | None:
    """Return plain Python that assigns the result of `turn` to `name`, or None for an unfinished turn or a table."""
    value = turn.value
    if turn.status != "done" or not turn.is_in_conversation:
        return None
    if schema_name is None:
        return f"class _Answer(str):\n    text = property(str)\n\n\n{name} = _Answer({turn.text!r})"
    if is_literal(value):
        return f"{name} = {value!r}"
    output_schema = OutputSchema(schema)
    json_text = _to_round_trip_json(value, output_schema)
    is_class = isinstance(schema, type)  # `schema_name` may be an expression, such as `Item | None`.
    if json_text and is_class and dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        if is_literal(fields):
            arguments = ", ".join(f"{field_name}={field_value!r}" for field_name, field_value in fields.items())
            return f"{name} = {schema_name}({arguments})"
    json_text = json_text or output_schema.extract_json(turn.reply_steps[-1].content)
    if is_class and isinstance(value, pydantic.BaseModel):
        return f"{name} = {schema_name}.model_validate_json({json_text!r})"
    return f"import pydantic\n\n{name} = pydantic.TypeAdapter({schema_name}).validate_json({json_text!r})"


def _to_round_trip_json(value: object, output_schema: OutputSchema) -> str | None:
    """Return `value` as JSON, or None if that parses to a different value, as when a validator transforms its input."""
    with contextlib.suppress(ValueError):
        text = pydantic_core.to_json(value, by_alias=True, round_trip=True).decode()
        if output_schema.validate_json(text) == value:
            return text
    return None
