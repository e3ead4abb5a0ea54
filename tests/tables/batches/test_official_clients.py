"""The providers' own clients drive the mock batch APIs, so the mock has the paths and the shapes that they expect."""

import io
import json

import pytest

from tests.support.provider import MockError

pytestmark = pytest.mark.slow
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


def encode_lines(lines):
    return "\n".join(map(json.dumps, lines)).encode()


@pytest.fixture
def openai_client(provider):
    import openai

    with openai.OpenAI(api_key="unused", base_url=f"{provider.url}/v1", _strict_response_validation=True) as client:
        yield client


@pytest.fixture
def anthropic_client(provider):
    import anthropic

    with anthropic.Anthropic(api_key="unused", base_url=provider.url, _strict_response_validation=True) as client:
        yield client


@pytest.fixture
def gemini_client(provider):
    from google import genai

    with genai.Client(api_key="unused", http_options={"base_url": provider.url, "api_version": "v1beta"}) as client:
        yield client


def create_openai_batch(client, url="/v1/chat/completions", field_name="messages"):
    body = {"model": "gpt-4o", field_name: MESSAGES}
    lines = [{"custom_id": name, "method": "POST", "url": url, "body": body} for name in "ab"]
    file = client.files.create(file=("input.jsonl", encode_lines(lines)), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h", metadata={"k": "v"})


def create_anthropic_batch(client):
    params = {"model": "claude-sonnet-5", "max_tokens": 9, "system": "Be brief.", "messages": MESSAGES[1:]}
    return client.messages.batches.create(requests=[{"custom_id": name, "params": params} for name in "ab"])


def create_gemini_batch(client):
    request = {"contents": [{"role": "user", "parts": [{"text": "Hello"}]}]}
    content = io.BytesIO(encode_lines({"key": name, "request": request} for name in "ab"))
    file = client.files.upload(file=content, config={"mime_type": "application/jsonl"})
    return client.batches.create(model="gemini-3.8-flash", src=file.name, config={"display_name": "name"})


@pytest.mark.parametrize(("url", "field_name"), [("/v1/chat/completions", "messages"), ("/v1/responses", "input")])
def test_openai_client_reads_output_and_error_files(provider, openai_client, url, field_name):
    from openai.types.chat import ChatCompletion
    from openai.types.responses import Response

    provider.enqueue("Hi", MockError(400))
    batch = openai_client.batches.retrieve(create_openai_batch(openai_client, url, field_name).id)
    output = json.loads(openai_client.files.content(batch.output_file_id).text)
    error = json.loads(openai_client.files.content(batch.error_file_id).text)
    response_type = ChatCompletion if field_name == "messages" else Response
    assert response_type.model_validate(output["response"]["body"]).usage.total_tokens == 120
    assert (batch.status, error["custom_id"], error["response"]["status_code"]) == ("completed", "b", 400)
    assert openai_client.files.delete(batch.output_file_id).deleted


def test_openai_client_lists_pages_and_cancels(provider, openai_client):
    provider.is_paused = True
    provider.page_size = 1
    create_openai_batch(openai_client)
    openai_client.batches.cancel(create_openai_batch(openai_client).id)
    batches = [(batch.status, batch.metadata) for batch in openai_client.batches.list()]
    assert batches == [("cancelled", {"k": "v"}), ("in_progress", {"k": "v"})]


def test_anthropic_client_reads_results(provider, anthropic_client):
    provider.enqueue("Hi", MockError(400))
    batch = create_anthropic_batch(anthropic_client)
    results = {line.custom_id: line.result for line in anthropic_client.messages.batches.results(batch.id)}
    assert results["a"].message.content[0].text == "Hi"
    assert results["b"].error.error.type == "invalid_request_error"
    assert anthropic_client.messages.batches.delete(batch.id).type == "message_batch_deleted"


def test_anthropic_client_lists_pages_and_cancels(provider, anthropic_client):
    provider.is_paused = True
    provider.page_size = 1
    create_anthropic_batch(anthropic_client)
    anthropic_client.messages.batches.cancel(create_anthropic_batch(anthropic_client).id)
    batches = anthropic_client.messages.batches.list()
    assert [(batch.processing_status, batch.request_counts.canceled) for batch in batches] == [
        ("ended", 2),
        ("in_progress", 0),
    ]


def test_gemini_client_reads_results(provider, gemini_client):
    from google.genai import types

    provider.enqueue("Hi", MockError(400))
    batch = gemini_client.batches.get(name=create_gemini_batch(gemini_client).name)
    error, output = map(json.loads, gemini_client.files.download(file=batch.dest.file_name).splitlines())
    assert batch.state == types.JobState.JOB_STATE_SUCCEEDED
    assert types.Candidate.model_validate(output["response"]["candidates"][0]).content.parts[0].text == "Hi"
    assert types.JobError.model_validate(error["error"]).code == 3
    gemini_client.files.delete(name=batch.dest.file_name)
    assert provider.batches[0].output_file not in provider.files


def test_gemini_client_lists_pages_and_cancels(provider, gemini_client):
    provider.is_paused = True
    provider.page_size = 1
    create_gemini_batch(gemini_client)
    gemini_client.batches.cancel(name=create_gemini_batch(gemini_client).name)
    batches = [(batch.state.name, batch.display_name) for batch in gemini_client.batches.list()]
    assert batches == [("JOB_STATE_CANCELLED", "name"), ("JOB_STATE_RUNNING", "name")]
