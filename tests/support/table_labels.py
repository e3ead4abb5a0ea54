"""A schema and a mock reply for tests of table jobs."""

import datetime
import json
from typing import Literal

import pydantic


class Label(pydantic.BaseModel):
    mood: Literal["glad", "sad"]
    score: int | None
    urgent: bool
    due: datetime.date


def make_label_reply(request):
    """Return the JSON of a `Label`, with an invalid `mood` if the prompt is "row 7"."""
    mood = "confused" if request.texts[0] == "row 7" else "glad"
    return json.dumps({"mood": mood, "score": 1, "urgent": False, "due": "2027-01-02"})
