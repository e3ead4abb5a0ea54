"""Every outbound path redacts secrets, reports them by name, and leaves other data unchanged."""

import collections
import dataclasses
import json
import random
import string
import threading
import types
from pathlib import Path

import pandas as pd
import pydantic
import pytest
import requests
from google.antigravity import LocalAgentConfig
from google.antigravity.hooks import hooks
from google.antigravity.types import HookResult

from agsdk_notebook import InputError, ModelError
from agsdk_notebook.credentials import Credentials
from agsdk_notebook.redaction import Redactor, restore_redacted_lines
from agsdk_notebook.values.describe import describe_reference, describe_value
from agsdk_notebook.views import trigger_card
from tests.support.provider import MockReply, make_tool_call
from tests.support.waiting import wait_until

SECRET = "sk-live-Zq81aB3dE5fG7hXw27"
TOKEN = "Zq81aB3dE5fG7hJ9kL1mXw27"
SECRET_KEYS = ["api_key", "password", "client_secret", "access_token", "DB_PASSWORD"]
#: Secrets with characters that JSON, repr, CSV, HTML or Markdown escape. No escaping changes the prefix or suffix.
ESCAPABLE_SECRETS = [f"Zq81{middle}Xw27" for middle in ("\\", '"', "ü", "$&", "'", "'\"", "<*_", " /", "\t")]
CASES_PER_PATH = 8
CONTAINER_FACTORIES = [
    lambda key, value: {key: value},
    lambda key, value: collections.OrderedDict({"region": "eu", key: value}),
    lambda key, value: types.SimpleNamespace(**{key: value}),
    lambda key, value: dataclasses.make_dataclass("Settings", [key])(value),
    lambda key, value: collections.namedtuple("Settings", [key])(value),
    lambda key, value: pydantic.create_model("Settings", **{key: (object, ...)})(**{key: value}),
    lambda key, value: [{key: value}, 1],
    lambda key, value: ({key: value},),
]


def generate_secret(rng):
    """Return a secret whose first and last four characters no escaping changes."""
    middle = rng.choices(string.ascii_letters + string.digits + "\\\"'ü$&<*_/+=", k=rng.randint(6, 40))
    return f"Zq81{''.join(middle)}Xw27"


def generate_container(rng, key, value):
    container = rng.choice(CONTAINER_FACTORIES)(key, value)
    for _ in range(rng.randint(0, 2)):
        container = rng.choice(CONTAINER_FACTORIES)("database", container)
    return container


def generate_data(rng):
    """Return records whose keys and values resemble secrets."""
    word = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 20)))
    identifier = f"{rng.getrandbits(96):024x}"
    record = {
        "token": rng.choice([word, identifier]),
        "key": f"data/2024/{identifier}.parquet",
        "idempotency_key": identifier,
        "next_page_token": identifier,
        "url": f"https://example.com/commit/{identifier}",
        "text": "".join(rng.choices(string.printable, k=40)),
    }
    return [record] * rng.randint(1, 3)


def format_expected_note(name):
    return f"Redacted {name}: the model sees [secret] instead."


def assert_no_secret(text):
    assert "Zq81" not in text
    assert "Xw27" not in text


def read_store():
    return b"".join(path.read_bytes() for path in Path(".agsdk").glob("store.db*")).decode(errors="replace")


def read_written_files(session):
    """Return the text of the store, the record file and a new export."""
    if session.current_chat.transcript.current_turns:
        session.export("export.md")
    session.workspace.store.flush()
    paths = [*Path(".agsdk").rglob("*"), Path("answers.jsonl"), Path("export.md")]
    return b"".join(path.read_bytes() for path in paths if path.is_file()).decode(errors="replace")


# Each path sends `value`, and returns the notes that the user sees.


async def send_reference(session, provider, value):
    return (await session.current_chat.ask("Check {{value}}", variables={"value": value})).notes


async def send_attachment(session, provider, value):
    return (await session.current_chat.ask("Check", attach=[[value]])).notes


async def send_preview(session, provider, value):
    return session.current_chat.preview("Check {{value}}", variables={"value": value}).splitlines()


async def send_tool_result(session, provider, value):
    def load_value():
        return value

    session.current_chat.tools.add(load_value)
    provider.enqueue(make_tool_call("load_value"))
    return (await session.current_chat.ask("Load")).notes


async def send_tool_error(session, provider, value):
    def load_value():
        raise ValueError(f"Cannot use {value}")

    session.workspace.variables["value"] = value
    session.current_chat.tools.add(load_value)
    provider.enqueue(make_tool_call("load_value"))
    return (await session.current_chat.ask("Load")).notes


async def send_trigger_reference(session, provider, value):
    session.workspace.variables["value"] = value
    await session.triggers.every("check", "1h", "Check {{value}}")
    return (await session.triggers.test("check")).notes


async def send_trigger_call(session, provider, value):
    await session.triggers.every("check", "1h", "Check {{result}}", call=lambda: value)
    return (await session.triggers.test("check")).notes


async def send_shared_value(session, provider, value):
    job = session.current_chat.create_table_job("each", [["a"]], "{{row}} {{value}}", variables={"value": value})
    return (await job.start(session.current_chat)).notes


async def send_shared_value_preview(session, provider, value):
    job = session.current_chat.create_table_job("each", [["a"]], "{{row}} {{value}}", variables={"value": value})
    return job.preview().splitlines()


async def send_over_question(session, provider, value):
    return (await session.current_chat.ask("Check {{value}}", variables={"value": value}, over=["a"])).notes


async def send_each_row(session, provider, value):
    return (await session.current_chat.create_table_job("each", [[value]], "{{row}}").start(session.current_chat)).notes


async def send_over_row(session, provider, value):
    return (await session.current_chat.ask("Summarise", over=[value])).notes


async def send_frame(session, provider, value):
    return await send_reference(session, provider, pd.DataFrame([value]))


async def send_text_file(session, provider, value):
    Path("data.txt").write_text(json.dumps(value))
    return (await session.current_chat.ask("Check", attach="data.txt")).notes


async def send_typed_text(session, provider, value):
    return (await session.current_chat.ask(f"Check {value}", raw=True)).notes


async def send_typed_preview(session, provider, value):
    return session.current_chat.preview(f"Check {value}", raw=True).splitlines()


async def send_instructions(session, provider, value):
    session.current_chat.system = f"Use {value}"
    return (await session.current_chat.ask("Hello")).notes


async def send_tool_default(session, provider, value):
    def connect(settings: str = str(value)):
        pass

    session.current_chat.tools.add(connect)
    return (await session.current_chat.ask("Hello")).notes


async def send_hook_denial(session, provider, value):
    """Send `value` as a hook's denial message, which is also in the tool result's replay key."""

    def load_value():
        pass

    @hooks.pre_tool_call_decide
    async def deny(tool_call):
        return HookResult(allow=False, message=str(value))

    session.current_chat.configure(LocalAgentConfig(hooks=[deny], tools=[load_value]))
    provider.enqueue(make_tool_call("load_value"))
    return (await session.current_chat.ask("Load")).notes


#: Paths on which the value is searched for secret-named keys.
SEARCHED_PATHS = [
    send_reference,
    send_attachment,
    send_preview,
    send_tool_result,
    send_tool_error,
    send_trigger_reference,
    send_trigger_call,
    send_shared_value,
    send_shared_value_preview,
    send_over_question,
]
#: Paths on which only secrets from the environment are redacted.
DATA_PATHS = [send_each_row, send_over_row, send_frame, send_text_file]
TYPED_PATHS = [send_typed_text, send_typed_preview, send_instructions, send_tool_default, send_hook_denial]


def serialize_requests(provider):
    return json.dumps([request.body for request in provider.requests])


@pytest.mark.parametrize("send", SEARCHED_PATHS)
async def test_secret_named_key_is_redacted_and_reported(session, provider, send):
    rng = random.Random(send.__name__)
    session.record("answers.jsonl")
    for _ in range(CASES_PER_PATH):
        key = rng.choice(SECRET_KEYS)
        notes = await send(session, provider, generate_container(rng, key, generate_secret(rng)))
        assert format_expected_note(key) in notes
        assert_no_secret(serialize_requests(provider) + str(notes))
    assert_no_secret(read_written_files(session))


@pytest.mark.parametrize("send", SEARCHED_PATHS + DATA_PATHS + TYPED_PATHS)
async def test_known_secret_is_redacted_and_reported(session, provider, monkeypatch, send):
    rng = random.Random(send.__name__)
    session.record("answers.jsonl")
    for index in range(CASES_PER_PATH):
        secret = generate_secret(rng)
        monkeypatch.setenv(f"SHOP{index}_TOKEN", secret)
        notes = await send(session, provider, {"comment": f"It is {secret}"})
        assert format_expected_note(f"SHOP{index}_TOKEN") in notes
        assert_no_secret(serialize_requests(provider) + str(notes))
    assert_no_secret(read_written_files(session))


@pytest.mark.parametrize("send", DATA_PATHS)
async def test_rows_and_files_keep_secret_named_columns(session, provider, send):
    notes = await send(session, provider, {"token": TOKEN, "key": TOKEN, "password": TOKEN})
    assert provider.requests[-1].last_text.count(TOKEN) == 3
    assert "Redacted" not in str(notes)


@pytest.mark.parametrize("send", SEARCHED_PATHS)
async def test_data_without_secrets_is_not_redacted(session, provider, send):
    rng = random.Random(send.__name__)
    for _ in range(CASES_PER_PATH):
        notes = await send(session, provider, generate_data(rng))
        assert "[secret]" not in serialize_requests(provider) + str(notes)


def test_description_of_data_without_secrets_is_byte_identical():
    rng = random.Random(0)
    for _ in range(300):
        records = generate_data(rng)
        value = rng.choice([records, json.dumps(records), generate_container(rng, "rows", records)])
        assert describe_reference("value", value, Redactor(), "value") == describe_value("value", value, str)


ORDINARY_VALUES = [
    {"key": "PLATFORM-1234", "summary": "Duplicate of PLATFORM-1234"},
    {"Key": "raw/dt=2024-01-05/part-0001.csv"},
    {"key": TOKEN},
    {"partition_key": "sales_q1_2024"},
    {"password_changed_at": "2024-01-05", "password_policy": "strict-v2"},
    {"last_password": "2024-01-05"},
    {"password": "varchar(255)"},
    {"eos_token": "<|endoftext|>", "mask_token": "[MASK]"},
    {"credentials": {"region": "ap-southeast-1"}, "api_keys": [{"id": TOKEN}], "tokens": [TOKEN]},
    {"uri": f"ipfs://{TOKEN}"},
    "https://github.com/pre-commit/pre-commit-hooks/commit/9f86d081884c7d659a2feaa0c55ad015a3bf4f1b",
    "https://x.org/a?key=population_by_country",
    '{"url":"http://shop:8080","email":"ana@example.com"}',
    "api_key = settings.openai_api_key",
]


@pytest.mark.parametrize("value", ORDINARY_VALUES, ids=str)
def test_ordinary_value_is_described_unchanged(value):
    assert describe_reference("value", value, Redactor(), "value") == describe_value("value", value, str)


async def test_variable_named_key_does_not_change_reference_or_tool_result(session, provider):
    session.workspace.variables["key"] = "sales_q1_2024"
    await session.current_chat.ask("{{key}}")
    await send_tool_result(session, provider, "Best: sales_q1_2024")
    assert provider.requests[0].last_text == "sales_q1_2024"
    assert "[secret]" not in serialize_requests(provider)


@pytest.mark.parametrize(
    ("value", "name"),
    [
        ({"api_keys": {"openai": SECRET}}, "api_keys"),
        ({"api_key": {"prod": SECRET}}, "api_key"),
        ({"api_keys": [SECRET]}, "api_keys"),
        ({"providers": [{"headers": {"Authorization": f"Bearer {SECRET}"}}]}, "Authorization"),
        ({"providers": [{"headers": {"x-api-key": SECRET}}]}, "x-api-key"),
        (requests.structures.CaseInsensitiveDict({"token": SECRET}), "token"),
        (types.MappingProxyType({"token": SECRET}), "token"),
        (collections.UserDict({"Authorization": f"Bearer {SECRET}"}), "Authorization"),
        ({"api_key": SECRET.encode()}, "api_key"),
        (f"api_key: {SECRET}\nregion: eu", "api_key"),
        (f"REGION=eu\nOPENAI_API_KEY={SECRET}", "OPENAI_API_KEY"),
        (f"{SECRET} was rejected: {{'api_key': '{SECRET}'}}", "api_key"),
    ],
)
def test_nested_or_unquoted_secret_is_redacted_and_reported(value, name):
    redactor = Redactor()
    assert_no_secret(describe_reference("value", value, redactor, "value").text)
    assert redactor.notes == [format_expected_note(name)]


@pytest.mark.parametrize(
    "line",
    [
        f"!wget https://example.com/d.csv?token={TOKEN}",
        f"!psql postgresql://ana:{TOKEN}@db/sales",
        f"%env OPENAI_API_KEY={SECRET}",
    ],
)
def test_unquoted_secret_in_source_is_restored(line):
    source = f"{line}\npd.read_cs('d.csv')"
    redactor = Redactor().with_secrets_in(sources=[source])
    redacted = redactor.with_output_search()(source)
    assert_no_secret(redacted)
    assert restore_redacted_lines(redacted, source, redactor) == source


def generate_token_log(line_count):
    rng = random.Random(0)
    tokens = (f"eyJhbGciOiJIUzI1NiJ9.{rng.getrandbits(800):0200x}" for _ in range(line_count))
    return "\n".join(json.dumps({"access_token": token}) for token in tokens)


def test_secrets_in_middle_of_long_text_are_redacted():
    description = describe_reference("log", generate_token_log(2000), Redactor())
    assert description.text == "\n".join(['{"access_token": "[secret]"}'] * 2000)


def test_number_of_remembered_secrets_is_bounded():
    # Each entry of `redactor.secrets` costs one pass over the text.
    redactor = Redactor().with_output_search()
    assert "eyJ" not in redactor(generate_token_log(1000))
    assert len(redactor.secrets) == 100


async def test_secret_in_shared_value_is_not_removed_from_rows(chat, provider):
    await chat.each([TOKEN], "{{row}} {{config}}", variables={"config": {"api_key": TOKEN}})
    assert provider.requests[0].last_text == f"{TOKEN} {{'api_key': '[secret]'}}"


async def test_reference_is_not_searched_for_secrets_of_other_variables(open_session, provider):
    await open_session(api_key=TOKEN, order=TOKEN).current_chat.ask("{{order}}")
    assert provider.requests[0].last_text == TOKEN


@pytest.mark.parametrize(
    ("reference", "name"),
    [
        ("config.api_key", "api_key"),
        ("config_json", "api_key"),
        ("account", "private_key"),
        ("database", "the password in database"),
    ],
)
async def test_secret_in_string_is_redacted(chat, provider, reference, name):
    variables = {
        "config": {"api_key": SECRET},
        "config_json": json.dumps({"api_key": SECRET}),
        "account": {"private_key": f"-----BEGIN PRIVATE KEY-----\n{TOKEN}\n-----END PRIVATE KEY-----\n"},
        "database": f"postgresql://ana:{TOKEN}@db/sales",
    }
    turn = await chat.ask("{{" + reference + "}}", variables=variables)
    assert_no_secret(serialize_requests(provider))
    assert format_expected_note(name) in turn.notes


def test_secret_in_notebook_is_redacted_and_reported_for_tools_cells_fix_and_triggers(saved_notebook, provider):
    def save_and_run(source):
        cell = saved_notebook.add_cell(source)
        saved_notebook.save()
        return saved_notebook.run(cell).text

    Path("config.json").write_text(json.dumps({"api_key": SECRET}))
    saved_notebook.run("%agent allow run_python read_notebook inspect")
    saved_notebook.run(
        "import json, pathlib\nconfig = json.loads(pathlib.Path('config.json').read_text())\nprint(config)"
    )

    # Tool results.
    tool_calls = [
        make_tool_call("run_python", code="print(config)"),
        make_tool_call("run_python", code="config['api_key']"),
        make_tool_call("run_python", code="int(config['api_key'])"),
        make_tool_call("read_notebook"),
        make_tool_call("inspect", name="config"),
    ]
    for index, tool_call in enumerate(tool_calls):
        provider.enqueue(tool_call, "Done.")
        assert format_expected_note("api_key") in save_and_run(f"%%agent\nQuestion {index}")

    # Cell outputs sent with --cells.
    assert format_expected_note("api_key") in save_and_run("%%agent --cells 1\nExplain")

    # The traceback sent by `%agent fix`.
    saved_notebook.try_run(saved_notebook.add_cell("int(config['api_key'])"))
    provider.enqueue("```python\npass\n```")
    assert format_expected_note("api_key") in save_and_run("%agent fix")
    assert_no_secret(serialize_requests(provider))

    # The error sent by a cell trigger.
    saved_notebook.run('%trigger cell crash "{{cell.error}}" --failed')
    saved_notebook.run("from agsdk_notebook import session")
    saved_notebook.try_run(saved_notebook.add_cell("float(config['api_key'])"))
    expected_note = format_expected_note("api_key")
    wait_until(lambda: expected_note in saved_notebook.kernel.evaluate("session().triggers['crash'].warnings"))
    assert_no_secret(serialize_requests(provider))


@pytest.mark.parametrize(
    "url",
    [
        f"https://hooks.slack.com/services/T0123ABCD/B0123ABCD/{TOKEN}",
        f"https://discord.com/api/webhooks/123456789012345678/{TOKEN}",
        f"https://example.webhook.office.com/webhookb2/a@b/IncomingWebhook/{TOKEN}/c",
        f"https://prod-1.westus.logic.azure.com/workflows/1/triggers/manual/paths/invoke?sv=1.0&sig={TOKEN}",
        f"https://chat.googleapis.com/v1/spaces/A/messages?key={TOKEN}&token={TOKEN}",
        f"slack://T0123ABCD/B0123ABCD/{TOKEN}/#alerts",
        f"tgram://123456789:{TOKEN}/42",
        f"pover://user@{TOKEN}",
    ],
)
async def test_notification_url_is_redacted_before_any_trigger_names_it(session, provider, url):
    def get_target():
        return f"Posting to {url} with {TOKEN}"

    Path(".env").write_text(f"TEAM_URL='{url}'")
    session.record("answers.jsonl")
    session.current_chat.tools.add(get_target)
    provider.enqueue(make_tool_call("get_target"), f"It is {url}")
    turn = await session.current_chat.ask(f"Is it {url}?")
    assert "TEAM_URL" in str(turn.notes)
    assert_no_secret(serialize_requests(provider) + read_written_files(session))


@pytest.mark.parametrize(
    "url",
    [
        "https://example.com/raw/0f1e2d3c4b5a69788796a5b4/sales.csv",
        "https://example.com/docs/webhooks/about-webhooks-and-events",
        "http://localhost:8000/hooks/issue",
        "s3://bucket/0f1e2d3c4b5a69788796a5b4/sales.parquet",
        "postgresql+psycopg://db/analytics2024warehouse",
    ],
)
def test_url_without_credential_is_not_redacted(tmp_path, monkeypatch, url):
    monkeypatch.setenv("SOURCE_URL", url)
    assert Credentials(tmp_path).redact(url) == url


def write_trigger_file(**fields):
    entry = {"name": "report", "type": "cron", "schedule": "@daily", "prompt": "Report"} | fields
    Path("triggers.json").write_text(json.dumps({"triggers": [entry]}))


async def test_secret_in_trigger_file_name_expands_to_variable_name(session, provider, monkeypatch, caplog):
    monkeypatch.setenv("GH_TOKEN", SECRET)
    write_trigger_file(name="sync-${GH_TOKEN}", prompt="Use ${GH_TOKEN}")
    (trigger,) = await session.triggers.load("triggers.json")
    await session.triggers.test(trigger.name)
    assert trigger.name == "sync-GH_TOKEN"
    assert format_expected_note("GH_TOKEN") in trigger.warnings
    assert_no_secret(serialize_requests(provider))
    assert_no_secret(read_written_files(session))
    assert_no_secret(caplog.text)
    assert_no_secret(trigger_card.format_trigger_text(trigger))


async def test_trigger_file_error_does_not_quote_secret(session, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", SECRET)
    write_trigger_file(type="${GH_TOKEN}")
    with pytest.raises(InputError, match=r"'\[secret]' is unknown"):
        await session.triggers.load("triggers.json")


async def test_trigger_name_with_secret_is_rejected(session, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", SECRET)
    with pytest.raises(InputError, match=r"name 'sync-\[secret]' contains a secret"):
        await session.triggers.every(f"sync-{SECRET}", "1h", "Report")
    assert_no_secret(read_written_files(session))


@pytest.mark.parametrize("value", [TOKEN, {"key": f"sk-{TOKEN}"}], ids=["variable", "dict"])
async def test_api_key_under_the_name_key_is_redacted(open_session, provider, value):
    await open_session(key=value).current_chat.ask("{{key}}")
    assert "[secret]" in provider.requests[0].last_text
    assert TOKEN not in provider.requests[0].last_text


@pytest.fixture(params=ESCAPABLE_SECRETS)
def escapable_secret(request, chat, monkeypatch):
    """Set DB_PASSWORD to each secret, and give `chat` a tool whose exception contains it in escaped forms."""
    secret = request.param

    def load_settings(password: str = ""):
        raise ValueError(json.dumps({"password": secret}) + repr(secret.encode()))

    monkeypatch.setenv("DB_PASSWORD", secret)
    chat.tools.add(load_settings)
    return secret


async def test_escaped_secret_in_values_rows_and_tool_error_is_redacted(chat, provider, escapable_secret):
    frame = pd.DataFrame({"password": [escapable_secret], "nested": [[escapable_secret]]})
    variables = {"mapping": {escapable_secret: [escapable_secret]}, "frame": frame, "array": frame.values}
    provider.enqueue(make_tool_call("load_settings"))

    await chat.ask("{{mapping}} {{frame}} {{array}}", variables=variables)
    await chat.each(frame, "{{row}}")

    assert_no_secret(serialize_requests(provider))
    assert all("[secret]" in request.last_text for request in provider.requests)
    assert_no_secret(read_store())


async def test_escapable_secret_in_prompt_is_not_sent_or_stored(chat, provider, escapable_secret):
    provider.enqueue(make_tool_call("load_settings", password=escapable_secret), f"You typed {escapable_secret}")
    chat.system = f"Use {escapable_secret}"

    turn = await chat.ask(f"I typed {escapable_secret}")

    assert_no_secret(json.dumps(provider.requests[0].body))
    assert format_expected_note("DB_PASSWORD") in turn.notes
    assert_no_secret(read_store())


def test_escaped_secret_in_cells_is_absent_from_request_output_and_store(provider, start_kernel):
    kernel = start_kernel(**{f"DB{index}_PASSWORD": secret for index, secret in enumerate(ESCAPABLE_SECRETS)})
    kernel.try_run(f"secrets = {ESCAPABLE_SECRETS!r}\nprint(secrets)\n{{}}[tuple(secrets)]")
    kernel.run("%agent allow run_python")
    provider.enqueue(
        "```python\npass\n```", make_tool_call("run_python", code="print(secrets)"), "\n\n".join(ESCAPABLE_SECRETS)
    )

    executions = [kernel.run("%agent fix"), kernel.run("%%agent --cells 1\nWhy?")]

    assert_no_secret(json.dumps(provider.requests[-1].body))
    for execution in executions:
        assert_no_secret(execution.markdown)
        assert_no_secret(execution.text)
    assert_no_secret(read_store())


async def test_secret_in_truncated_reply_is_redacted_in_next_request(chat, provider, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "hunter2hunter2")
    provider.enqueue(MockReply("It is hunter2hunter2", finish_reason="length"))
    with pytest.raises(ModelError):
        await chat.ask("Hi")

    await chat.ask("Next")

    assert provider.requests[-1].texts[1].startswith("It is [secret]")


def test_secret_split_across_stream_deltas_is_never_displayed(provider, start_kernel):
    kernel = start_kernel(MY_API_KEY="sk-abcdefgh12345678")
    iopub_contents = []
    kernel.on_message = lambda message: iopub_contents.append(str(message["content"]))
    resume_stream = threading.Event()
    deltas = ["It is sk", "-abcdefgh", resume_stream, "12345678 and more", threading.Event()]
    provider.enqueue(MockReply(deltas, deltas_per_second=5))

    kernel.submit("%%agent\nSay it")
    kernel.wait_until(lambda: provider.requests and len(provider.requests[0].delta_timestamps) == 2)
    kernel.wait_for_text("It is</p>")
    resume_stream.set()
    kernel.wait_for_text("It is &#91;secret] and more")

    assert "abcd" not in "".join(iopub_contents)


@pytest.fixture
def project_secret(monkeypatch):
    """Return the value of DB_PASSWORD, which the instructions in agsdk.toml contain."""
    secret = "tr0ub4dor-and-3-horses"
    monkeypatch.setenv("DB_PASSWORD", secret)
    Path("agsdk.toml").write_text(f'instructions = "Log in with {secret}."')
    return secret


async def test_secret_in_project_instructions_is_redacted_and_reported_once(chat, provider, project_secret):
    turn = await chat.ask("Hello")
    assert chat.system == "Log in with [secret]."
    assert project_secret not in str(provider.requests[0].body)
    assert turn.notes.count(format_expected_note("DB_PASSWORD")) == 1


async def test_secret_in_project_instructions_is_reported_in_preview(chat, project_secret):
    assert format_expected_note("DB_PASSWORD") in chat.preview("Hello")


async def test_secret_in_project_instructions_is_reported_in_table_job(chat, project_secret):
    turn = await chat.create_table_job("each", [["a"]], "{{row}}").start(chat)
    assert format_expected_note("DB_PASSWORD") in turn.notes
