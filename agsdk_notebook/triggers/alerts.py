"""The structured output of `--alert-if`, which evaluates a condition in the same request as the answer."""

import json
from dataclasses import dataclass
from typing import Any

from agsdk_notebook.messages import Json, Text
from agsdk_notebook.providers.structured_output import OutputSchema


@dataclass(frozen=True)
class AlertResult:
    """The model's evaluation of the alert condition."""

    alert: bool
    reason: str
    #: The reply parsed with `--schema`, if the trigger has one.
    value: object = None


class AlertSchema(OutputSchema):
    """An object schema with `reason` and `alert`, and `answer` if there is a `value_schema`."""

    def __init__(self, condition: str, value_schema: OutputSchema | None) -> None:
        # The schema and the instruction are hashed into replay keys: do not change them.
        # `reason` precedes `alert`, so that the model reasons before it decides.
        fields: Json = {"reason": {"type": "string"}, "alert": {"type": "boolean"}}
        definitions = {}
        if value_schema:
            answer_schema = dict(value_schema.json_schema)
            # `$ref` paths start at the root, so the definitions move to the outer schema.
            definitions = {name: answer_schema.pop(name) for name in ("$defs", "definitions") if name in answer_schema}
            fields = {"answer": answer_schema} | fields
        super().__init__({"type": "object", "properties": fields, "required": list(fields), **definitions})
        alert_instruction = (
            f"\n\nSet alert to whether this is true: {condition}\nGive the reason in a sentence or two, with figures."
        )
        self._value_schema = value_schema
        self.instruction = Text(alert_instruction + self.instruction.text)

    def parse_reply(self, text: str) -> Any:
        """Return the reply as an AlertResult."""
        reply = super().parse_reply(text)
        value = self._value_schema.parse_reply(json.dumps(reply["answer"])) if self._value_schema else None
        return AlertResult(reply["alert"], reply["reason"], value)
