"""Mock replies to the requests of `--pack`."""

import json


def read_pack(request):
    """Return the lines of a pack as dicts, or [] for an ordinary request."""
    rows_text = "".join(request.texts[:1]).partition("\n\nThe rows:\n")[2]
    return [json.loads(line) for line in rows_text.split("\n") if line]


def make_pack_reply(request):
    """Answer each row with "re: Row ROW", in a pack or in an ordinary request whose prompt is "Row {{row}}"."""
    answers = [{"id": line["id"], "answer": f"re: Row {line['row']}"} for line in read_pack(request)]
    return json.dumps({"answers": answers}) if answers else f"re: {request.last_text}"


def make_constant_reply(answer_json):
    """Return a reply function that gives every row the answer `answer_json`, in a pack or in an ordinary request."""

    def make_reply(request):
        answers = [f'{{"id": {line["id"]}, "answer": {answer_json}}}' for line in read_pack(request)]
        return f'{{"answers": [{", ".join(answers)}]}}' if answers else answer_json

    return make_reply
