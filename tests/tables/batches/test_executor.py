"""`--batch`: submission, results, resubmission and Stop."""

import json
from collections import Counter

import pydantic
import pytest

from agsdk_notebook import InputError, ModelError, Quote
from tests.support.batch_jobs import (
    PROMPT,
    count_requests_by_row,
    get_row,
    list_expected_answers,
    list_open_batches,
    submit_and_stop,
)
from tests.support.batches import BATCH_MODELS, NO_RESULT
from tests.support.provider import MockError, MockReply, make_echo_reply

ROWS = list(range(6))


class Score(pydantic.BaseModel):
    score: int


@pytest.fixture(params=BATCH_MODELS)
def protocol(request, chat):
    chat.use(BATCH_MODELS[request.param], **({"api": "responses"} if request.param == "responses" else {}))
    return request.param


async def test_each_row_gets_its_answer_with_no_online_request(chat, provider, protocol):
    frame = await chat.each(ROWS, PROMPT, batch=True)
    assert list(frame.answer) == list_expected_answers(ROWS)
    assert provider.requests == []
    assert {request.codec.name for request in provider.batch_requests} == {protocol}


async def test_batch_costs_half_of_the_online_price(chat, provider, protocol):
    batch_frame = await chat.each(ROWS, PROMPT, batch=True)
    online_frame = await chat.each(ROWS, PROMPT, again=True)
    assert batch_frame.attrs["cost_usd"] == pytest.approx(online_frame.attrs["cost_usd"] / 2)
    assert batch_frame.attrs["total_tokens"] == online_frame.attrs["total_tokens"]


async def test_batch_and_online_jobs_replay_each_others_answers(chat, provider):
    await chat.each(ROWS[:2], PROMPT)
    await chat.each(ROWS, PROMPT, batch=True)
    frame = await chat.each(ROWS, PROMPT)
    assert list(frame.answer) == list_expected_answers(ROWS)
    assert count_requests_by_row(provider) == Counter(ROWS)


async def test_match_runs_as_a_batch(chat, provider):
    provider.default_reply = '{"match": 1}'
    frame = await chat.match(["oak desk", "red lamp"], ["lamp", "desk"], "The same product.", batch=True)
    assert (list(frame.match), provider.requests) == ([1, 0], [])


async def test_validator_gets_its_row_and_a_missing_quote_is_resubmitted(chat, provider):
    class Evidence(pydantic.BaseModel):
        quote: Quote

    provider.enqueue('{"quote": "invented"}', '{"quote": "late"}')
    frame = await chat.each(["It came late."], PROMPT, schema=Evidence, batch=True)
    assert list(frame.quote) == ["late"]


async def test_files_are_deleted_at_the_provider_after_collection(chat, provider, service):
    await chat.each(ROWS, PROMPT, batch=True)
    assert provider.files == {}


async def test_known_secret_is_redacted_in_a_batch(chat, provider, monkeypatch):
    secret = "sk-proj-" + "a1B2" * 12
    monkeypatch.setenv("OPENAI_API_KEY", secret)
    await chat.each([f"key {secret}"], PROMPT, batch=True)
    assert secret not in json.dumps(provider.batch_requests[0].body)


@pytest.mark.parametrize("model", ["azure/gpt-6-luna", "ollama/qwen3", "openrouter/openai/gpt-6-luna"])
async def test_other_provider_is_refused_before_any_request(chat, provider, model):
    chat.use(model, base_url=provider.url)
    with pytest.raises(InputError, match="needs the batch API of OpenAI, Anthropic or Gemini"):
        await chat.each(ROWS, PROMPT, batch=True)
    assert (provider.requests, provider.files) == ([], {})


async def test_job_is_split_at_the_request_limit(open_session, provider):
    await open_session(max_request_count=4).current_chat.each(ROWS, PROMPT, batch=True)
    assert [batch.request_count for batch in provider.batches] == [4, 2]


@pytest.mark.slow
async def test_batch_that_is_submitted_in_key_order_keeps_each_answer_on_its_row(chat, provider):
    rows = list(range(1100))
    frame = await chat.each(rows, PROMPT, batch=True, max_cost="$100")
    assert list(frame.answer) == list_expected_answers(rows)
    assert len(provider.batch_requests) == len(rows)


async def test_job_is_split_at_the_size_limit(open_session, provider):
    await submit_and_stop(open_session(max_bytes=1500).current_chat, provider, range(20))
    assert sum(batch.request_count for batch in provider.batches) == 20
    assert max(map(len, provider.files.values())) <= 1500


async def test_job_larger_than_the_queue_completes_without_a_repeated_row(chat, provider, service):
    provider.queue_capacity = 7
    frame = await chat.each(list(range(40)), PROMPT, batch=True)
    assert list(frame.answer) == list_expected_answers(range(40))
    assert count_requests_by_row(provider) == Counter(range(40))


async def test_queue_that_admits_no_row_ends_the_job_and_releases_its_reservation(session, chat, provider, service):
    provider.queue_capacity = 0
    with pytest.raises(ModelError, match="HTTP 429"):
        await chat.each(ROWS, PROMPT, batch=True)
    assert (list_open_batches(session), provider.files) == ([], {})


@pytest.mark.parametrize("failure", [MockError(500), NO_RESULT], ids=["server error", "missing"])
async def test_failed_row_is_resubmitted_twice(chat, provider, service, failure):
    provider.default_reply = lambda request: failure if get_row(request) == 2 else make_echo_reply(request)
    frame = await chat.each(ROWS, PROMPT, batch=True)
    assert list(frame.error.notna()) == [row == 2 for row in ROWS]
    assert count_requests_by_row(provider) == Counter([*ROWS, 2, 2])


@pytest.mark.parametrize("failure", [MockError(400), MockReply("x", finish_reason="safety")], ids=["400", "safety"])
async def test_rejected_row_fails_alone_and_is_not_resubmitted(chat, provider, service, failure):
    provider.enqueue(failure)
    frame = await chat.each(ROWS, PROMPT, batch=True)
    assert list(frame.error.notna()) == [row == 0 for row in ROWS]
    assert len(provider.batches) == 1


async def test_expired_rows_are_resubmitted(chat, provider, service):
    await submit_and_stop(chat, provider, ROWS)
    provider.end_batch(provider.batches[0], "expired", processed_count=2)
    provider.is_paused = False
    frame = await chat.each(ROWS, PROMPT, batch=True)
    assert list(frame.answer) == list_expected_answers(ROWS)
    assert count_requests_by_row(provider) == Counter(ROWS)


async def test_invalid_reply_is_resubmitted_with_its_validation_error(chat, provider, protocol):
    provider.enqueue('{"score": "high"}', '{"score": 3}')
    frame = await chat.each([0], PROMPT, schema=Score, batch=True)
    assert list(frame.score) == [3]
    assert provider.batch_requests[1].texts[1] == '{"score": "high"}'
    assert "score: Input should be a valid integer" in provider.batch_requests[1].last_text


async def test_replay_reports_the_tokens_of_every_attempt(chat, provider):
    provider.enqueue("no JSON", '{"score": 3}')
    await chat.each([0], PROMPT, schema=Score, batch=True)
    assert (await chat.each([0], PROMPT, schema=Score)).attrs["replayed_tokens"] == 240


async def test_schema_that_the_provider_rejects_is_resubmitted_in_the_prompt_only(chat, provider):
    provider.enqueue(MockError(400, "Invalid schema for response_format"), '{"score": 3}')
    frame = await chat.each([0], PROMPT, schema=Score, batch=True)
    retry = provider.batch_requests[1]
    assert list(frame.score) == [3]
    assert "response_format" not in retry.body
    assert '"score"' in retry.system_prompt + retry.last_text


async def test_job_submits_no_more_after_a_batch_in_which_every_row_failed(open_session, provider):
    provider.default_reply = MockError(400)
    chat = open_session(max_request_count=20, max_open_batch_count=1).current_chat
    with pytest.raises(ModelError, match="All rows of a batch failed"):
        await chat.each(list(range(100)), PROMPT, batch=True)
    assert len(provider.batches) == 1


async def test_batch_that_fails_validation_raises_the_providers_error(session, chat, provider):
    def fail_batch(operation, timing):  # It runs on the server's thread, so no response has only one of the changes.
        if operation == "status":
            provider.batches[0].error_code = "model_not_found"
            provider.batches[0].state = "failed"

    provider.intercept = fail_batch
    with pytest.raises(ModelError, match="model_not_found"):
        await chat.each(ROWS, PROMPT, batch=True)
    assert (len(provider.batches), list_open_batches(session)) == (1, [])


async def test_unknown_model_in_the_results_ends_the_job(chat, provider, service):
    provider.default_reply = MockError(404, "No such model.")
    with pytest.raises(ModelError, match=r"No such model\. Check the model's name"):
        await chat.each(ROWS, PROMPT, batch=True)
    assert len(provider.batches) == 1


@pytest.mark.parametrize("operation", ["upload", "status", "download"])
@pytest.mark.parametrize("fault", [MockError(503), "drop"], ids=["503", "drop"])
async def test_transient_failure_of_a_free_request_is_retried(chat, provider, operation, fault):
    faults = [fault] * 3
    provider.intercept = lambda name, timing: name == operation and faults and faults.pop()
    frame = await chat.each(ROWS, PROMPT, batch=True)
    assert list(frame.answer) == list_expected_answers(ROWS)
    assert len(provider.batches) == 1


async def test_stop_leaves_the_batch_running_and_names_it(chat, provider, service):
    turn = await submit_and_stop(chat, provider, ROWS)
    assert provider.batches[0].state == "running"
    assert any(provider.batches[0].id in note for note in turn.notes)


@pytest.mark.parametrize("replay_mode", ["on", "off"])
async def test_rerun_in_a_new_session_collects_the_batch(open_session, provider, monkeypatch, replay_mode):
    monkeypatch.setenv("AGSDK_REPLAY", replay_mode)
    await submit_and_stop(open_session().current_chat, provider, ROWS)
    provider.is_paused = False
    frame = await open_session().current_chat.each(ROWS, PROMPT, batch=True)
    assert list(frame.answer) == list_expected_answers(ROWS)
    assert len(provider.batches) == 1


async def test_rerun_with_again_collects_the_batch_and_replaces_the_stored_answers(chat, provider):
    await chat.each(ROWS, PROMPT)
    provider.default_reply = "new"
    await submit_and_stop(chat, provider, ROWS, again=True)
    provider.is_paused = False
    await chat.each(ROWS, PROMPT, batch=True, again=True)
    assert list((await chat.each(ROWS, PROMPT)).answer) == ["new"] * len(ROWS)
    assert len(provider.batches) == 1


async def test_rerun_with_again_does_not_resubmit_the_rows_that_it_has_collected(open_session, provider):
    chat = open_session(max_request_count=2).current_chat
    rows = list(range(4))
    await chat.each(rows, PROMPT)
    await submit_and_stop(chat, provider, rows, again=True)
    provider.end_batch(provider.batches[0])
    await submit_and_stop(chat, provider, rows, again=True)
    provider.is_paused = False
    frame = await chat.each(rows, PROMPT, batch=True, again=True)
    assert list(frame.answer) == list_expected_answers(rows)
    assert sorted(map(get_row, provider.batch_requests)) == rows


@pytest.mark.parametrize("again", [False, True])
async def test_start_of_an_interrupted_job_is_queried_once_and_only_with_again(chat, again):
    statements = []
    chat.workspace.store.open().set_trace_callback(statements.append)
    await chat.each(ROWS, PROMPT, batch=True, again=again)
    assert sum("min(job_started_at)" in statement for statement in statements) == int(again)


async def test_job_that_collects_some_rows_of_a_batch_keeps_the_others(chat, provider):
    await submit_and_stop(chat, provider, ROWS)
    provider.is_paused = False
    await chat.each(ROWS[:2], PROMPT, batch=True)
    frame = await chat.each([*ROWS, 6], PROMPT, batch=True)
    assert list(frame.answer) == list_expected_answers(range(7))
    assert count_requests_by_row(provider) == Counter(range(7))


async def test_online_job_is_refused_while_a_batch_has_its_rows(chat, provider):
    await submit_and_stop(chat, provider, ROWS)
    with pytest.raises(InputError, match=f"batch {provider.batches[0].id} is still running with 2 rows"):
        await chat.each([0, 1, 99], PROMPT)
    assert provider.requests == []


async def test_online_job_collects_an_ended_batch_and_sends_only_the_other_rows(chat, provider):
    await submit_and_stop(chat, provider, ROWS)
    provider.end_batch(provider.batches[0], "expired", processed_count=4)
    frame = await chat.each(ROWS, PROMPT)
    assert list(frame.answer) == list_expected_answers(ROWS)
    assert sorted(map(get_row, provider.requests)) == [4, 5]


async def test_collected_answers_replay_from_the_record_file(open_session, provider, tmp_path, monkeypatch):
    session = open_session()
    session.record("answers.jsonl")
    await session.current_chat.each(ROWS, PROMPT, batch=True)
    monkeypatch.setenv("AGSDK_HOME", str(tmp_path / "other"))
    monkeypatch.setenv("AGSDK_REPLAY", "only")
    other_session = open_session()
    other_session.record("answers.jsonl")
    frame = await other_session.current_chat.each(ROWS, PROMPT, batch=True)
    assert list(frame.answer) == list_expected_answers(ROWS)
