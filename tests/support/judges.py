"""Stub replies for `--match`, `--dedupe` and `--rank`, computed from the rows in each request."""

import json


def parse_rows(request):
    """Return the row to match, or None, and the numbered rows by id."""
    lines = [json.loads(line) for line in request.texts[0].splitlines() if line.startswith(('{"id": ', '{"row": '))]
    subject = next((line["row"] for line in lines if "id" not in line), None)
    return subject, {line["id"]: line["row"] for line in lines if "id" in line}


def create_match_judge(is_match):
    """Return a reply function that picks the first candidate for which `is_match(row, candidate)` is true."""

    def make_reply(request):
        subject, rows_by_id = parse_rows(request)
        matching_ids = (item_id for item_id, row in rows_by_id.items() if is_match(subject, row))
        return json.dumps({"match": next(matching_ids, None)})

    return make_reply


def create_rank_judge(get_score):
    """Return a reply function that orders the rows by descending `get_score(row)`."""

    def make_reply(request):
        _, rows_by_id = parse_rows(request)
        return json.dumps({"order": sorted(rows_by_id, key=lambda item_id: -get_score(rows_by_id[item_id]))})

    return make_reply
