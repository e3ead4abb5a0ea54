"""A Python function wrapped as a tool, with its schema and argument validation, and the types that tools use."""

import asyncio
import functools
import inspect
import json
import re
import typing
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pydantic

from agsdk_notebook.agent.cells import CellContext
from agsdk_notebook.agent.workspace import Question
from agsdk_notebook.codegen import is_literal
from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import CacheKeyParts, Json, Media, ToolSpec
from agsdk_notebook.providers.structured_output import replace_non_finite_numbers
from agsdk_notebook.text import to_single_line
from agsdk_notebook.turn import Omission, Turn

ToolFunction = Callable[..., Any]


@dataclass(frozen=True)
class ToolCallContext:
    """The context of one call, injected into a tool parameter that is annotated with this class."""

    turn: Turn
    cell: CellContext
    ask_user: Callable[[Question], Awaitable[list[str] | None]]
    #: The store key of this occurrence of the call, or None if the call cannot be identified.
    call_key: str | None
    #: Whether the call comes from a replayed reply.
    is_replayed: bool
    #: Whether the user who recorded that reply denied or edited the call.
    was_declined: bool


@dataclass(frozen=True)
class FormattedResult:
    """A tool's return value that is sent to the model without further formatting."""

    text: str
    media: tuple[Media, ...] = ()
    key_parts: CacheKeyParts = ()
    omissions: Sequence[Omission] = ()
    #: Replaces `text` in the replay key, if `text` has outputs or a traceback.
    key_text: str | None = None
    #: The text that release 0.2.0 hashed, if that can differ from `key_text`.
    legacy_text: str | None = None
    is_error: bool = False


class ToolFailure(Exception):
    """A tool error whose message is sent to the model without a traceback."""


class Tool:
    """A function with the name, description and parameter schema that a model needs to call it."""

    def __init__(self, function: ToolFunction, name: str | None = None, *, is_threaded: bool = False) -> None:
        """Build the tool's spec from the signature and docstring of `function`.

        Args:
            function: A synchronous or asynchronous callable.
            name: The tool's name. Defaults to the name of `function`.
            is_threaded: Run a synchronous function in a worker thread, as the SDK does with a config's tools.

        Raises:
            InputError: If the name is invalid, or a model could not supply the function's arguments.
        """
        self.function = function
        self.name: str = name or getattr(function, "__name__", type(function).__name__)
        self.is_threaded = is_threaded and not inspect.iscoroutinefunction(function)
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", self.name):
            raise InputError(
                f"A tool name must be an ASCII identifier of at most 64 characters, got {self.name!r}. "
                "Rename the function."
            )
        self._function_version = _get_function_version(function)
        #: The type name of each parameter that `bind` injects, by parameter name.
        self._injected_types: dict[str, str] = {}
        self._positional_only_parameters: list[inspect.Parameter] = []
        self._arguments_model: type[pydantic.BaseModel] | None = None
        # The schema and the description are hashed into replay keys, so their format must not change.
        schema = getattr(function, "input_schema", None)  # Set by the SDK's ToolWithSchema.
        if schema is None:
            self._arguments_model = self._build_arguments_model()
            schema = replace_non_finite_numbers(self._arguments_model.model_json_schema())
            for subschema in (schema, *schema["properties"].values()):
                subschema.pop("title", None)
        documented_function = function.func if isinstance(function, functools.partial) else function
        description = inspect.getdoc(documented_function) or self.name.replace("_", " ")
        self.spec = ToolSpec(self.name, description, schema)

    def with_function(self, function: ToolFunction) -> "Tool":
        """Return this tool if `function` is its function and is unchanged, otherwise a new tool of the same name."""
        if all(new is old for new, old in zip(_get_function_version(function), self._function_version, strict=True)):
            return self
        return Tool(function, self.name, is_threaded=self.is_threaded)

    def bind(self, arguments: Json, **injected_by_type: object) -> Callable[[], Any]:
        """Return a callable without parameters that runs the function.

        Args:
            arguments: The arguments from the model.
            injected_by_type: The values for context parameters, by type name.

        Raises:
            ValueError: If `arguments` are invalid. The message is for the model.
        """
        arguments = self._validate_arguments(arguments) | {
            name: injected_by_type[type_name] for name, type_name in self._injected_types.items()
        }
        positional_arguments = [
            arguments.pop(parameter.name, parameter.default) for parameter in self._positional_only_parameters
        ]
        call = functools.partial(self.function, *positional_arguments, **arguments)
        return functools.partial(_run_in_thread, call) if self.is_threaded else call

    def format_call_code(self, arguments: Json) -> str | None:
        """Return the call as Python source, or None if an argument is injected, positional-only or not a literal."""
        if self._injected_types or self._positional_only_parameters:
            return None
        arguments = self._validate_arguments(arguments)
        if not is_literal(arguments):
            return None
        argument_list = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        prefix = "await " if inspect.iscoroutinefunction(self.function) else ""
        return f"{prefix}{self.name}({argument_list})"

    def _validate_arguments(self, arguments: Json) -> Json:
        """Return `arguments` converted to the annotated types. Raises `ValueError` if they are invalid."""
        if self._arguments_model is None:
            return arguments
        try:
            validated = self._arguments_model.model_validate_json(json.dumps(arguments))
        except pydantic.ValidationError as error:
            # The exception's class and message become a tool result, which is hashed into replay keys.
            problems = (f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors())
            raise ValueError(f"Invalid arguments. {'; '.join(problems)}") from None
        fields = self._arguments_model.model_fields.items()
        return arguments | {
            str(field.alias): getattr(validated, name) for name, field in fields if field.alias in arguments
        }

    def _build_arguments_model(self) -> type[pydantic.BaseModel]:
        """Return a pydantic model of the model-supplied parameters. Record the injected and positional-only ones."""
        try:
            parameters = inspect.signature(self.function, eval_str=True).parameters.values()
        except Exception as error:
            raise InputError(
                f"Cannot read the signature of {self.name} ({to_single_line(str(error), 100)}). "
                "Define the types in its annotations, or wrap it in another function."
            ) from None
        fields: dict[str, Any] = {}
        for index, parameter in enumerate(parameters):
            annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
            default = ... if parameter.default is parameter.empty else parameter.default
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional_only_parameters.append(parameter)
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            member_types = (annotation, *typing.get_args(annotation))
            if any(getattr(member_type, "__name__", "") == "ToolContext" for member_type in member_types):
                self._injected_types[parameter.name] = "ToolContext"
            elif annotation is ToolCallContext:
                self._injected_types[parameter.name] = "ToolCallContext"
            elif _has_json_schema(annotation):
                # The function applies its own defaults. The schema lists only those that are JSON scalars.
                is_scalar = default is ... or isinstance(default, str | int | float | None)
                options: Any = {"default": default} if is_scalar else {"default_factory": lambda: None}
                fields[f"argument{index}"] = (annotation, pydantic.Field(alias=parameter.name, **options))
            elif default is ...:
                raise InputError(
                    f"A model cannot supply {self.name}'s parameter {parameter.name} "
                    f"({to_single_line(str(annotation), 60)}). "
                    "Give it a default, or read the notebook's variable inside the function."
                )
        has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        config = pydantic.ConfigDict(extra="allow" if has_var_keyword else "forbid")
        return pydantic.create_model(self.name, __config__=config, **fields)


async def _run_in_thread(call: Callable[[], Any]) -> Any:
    result = await asyncio.to_thread(call)
    return await result if inspect.isawaitable(result) else result


def _has_json_schema(annotation: Any) -> bool:
    try:
        pydantic.TypeAdapter(annotation).json_schema()
    except pydantic.PydanticUserError:
        return False
    return True


def _get_function_version(function: ToolFunction) -> tuple[object, ...]:
    """Return `function` with its code and defaults, which `%autoreload` replaces within the same function object."""
    return function, *(getattr(inspect.unwrap(function), name, None) for name in ("__code__", "__defaults__"))
