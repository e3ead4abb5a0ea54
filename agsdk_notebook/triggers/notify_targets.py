"""Validation of `--notify` targets and delivery to them: a Markdown file, or a service that Apprise supports."""

import importlib.util
import logging
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agsdk_notebook import markdown
from agsdk_notebook.credentials import Credentials
from agsdk_notebook.errors import InputError, TriggerError
from agsdk_notebook.text import expand_user_path, format_code_block, strip_control_codes, to_single_line

FILE_TARGET_PREFIX = "file:"
_SEND_TIMEOUT_SECONDS = 30
# Services differ in what they escape, and Apprise converts "!channel>" to a mention. No service parses these.
_FULLWIDTH_ANGLE_BRACKETS = str.maketrans("<>", "\uff1c\uff1e")
#: A fenced code block, which may be unclosed, or else a run of non-empty lines.
_MARKDOWN_BLOCK = re.compile(
    r"^(?P<fence>`{3,})(?P<language>\w*)\n(?P<code>.*?)(?:^(?P=fence)$|\Z)|[^\n]+(?:\n(?!```)[^\n]+)*",
    re.MULTILINE | re.DOTALL,
)
#: A tag, an image, a link other than an inline HTTP link, or a fence that could end a later code block.
_ACTIVE_MARKUP = re.compile(r"<[A-Za-z/!?]|!\[|\]\((?!https?://)|\]:|```|~~~")
# Apprise's log records can contain a secret URL, and the root logger would write them to a cell's output.
logging.getLogger("apprise").propagate = False


def normalize_target(target: object, credentials: Credentials, variables: Mapping[str, Any] | None) -> str:
    """Validate `target` and return its stored form: "file:" and an absolute path, or a variable name, never a URL."""
    if isinstance(target, str) and target.startswith(FILE_TARGET_PREFIX) and target != FILE_TARGET_PREFIX:
        path = expand_user_path(target.removeprefix(FILE_TARGET_PREFIX)).absolute()
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"--notify (notify=) cannot append to {path}. Use a file in an existing directory.")
        return f"{FILE_TARGET_PREFIX}{path}"
    if not (isinstance(target, str) and target.isidentifier()):
        # The message omits `target`, which may be the secret URL.
        raise InputError(
            "--notify (notify=) must be file:PATH or the name of a variable that holds a URL. "
            "Do not pass the URL itself, which is a secret."
        )
    _create_apprise_client(target, credentials, variables)
    return target


def get_target_path(target: str) -> Path | None:
    """Return the path of a file target, or None for any other target."""
    return Path(target.removeprefix(FILE_TARGET_PREFIX)) if target.startswith(FILE_TARGET_PREFIX) else None


def send_notification(
    target: str, title: str, body: str, credentials: Credentials, variables: Mapping[str, Any] | None
) -> None:
    """Deliver a notification to `target`, blocking until it is sent. Raise TriggerError if delivery fails."""
    if path := get_target_path(target):
        heading = f"## {time.strftime('%Y-%m-%d %H:%M %Z')} · {to_single_line(title, 300)}"
        text = _MARKDOWN_BLOCK.sub(_fence_active_block, strip_control_codes(f"{heading}\n\n{body}")).rstrip()
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(f"{text}\n\n")
        except OSError as error:
            raise TriggerError(f"Cannot append to {path}: {error.strerror}.") from None
        return
    body = escape_mentions(markdown.to_plain_text(body)).translate(_FULLWIDTH_ANGLE_BRACKETS)
    title = escape_mentions(to_single_line(title, 200)).translate(_FULLWIDTH_ANGLE_BRACKETS)
    client = _create_apprise_client(target, credentials, variables)
    result = client.notify(body or title, title, body_format="text", timeout=_SEND_TIMEOUT_SECONDS)
    if not result:
        reason = " ".join(entry.message for entry in result.logs()) or "The service gave no reason."
        raise TriggerError(f"Delivery to {target} failed. {to_single_line(credentials.get_redactor()(reason), 300)}")


def _fence_active_block(block: re.Match[str]) -> str:
    """Return `block` as written. Fence it if it has active markup, since escapes would be unreadable in an editor."""
    if block["fence"]:
        return format_code_block(block["code"], block["language"])
    return format_code_block(block[0]) if _ACTIVE_MARKUP.search(block[0]) else block[0]


def format_timestamp(timestamp: float) -> str:
    """Format the Unix time `timestamp` as a local date and time with its zone."""
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(timestamp))


def escape_mentions(text: str) -> str:
    """Insert a zero-width space into each mention, so that it notifies no user or channel."""
    return re.sub(r"(?<![\w.])@(?=\S)|<(?=[!@#])", "\\g<0>\u200b", text)


def _create_apprise_client(variable_name: str, credentials: Credentials, variables: Mapping[str, Any] | None) -> Any:
    """Return a client for the URL in `variable_name`, and register the URL as a secret. Raise InputError if invalid."""
    if importlib.util.find_spec("apprise") is None:
        raise InputError(
            f'--notify {variable_name} needs Apprise: run `pip install ".[notify]"` in the agsdk-notebook directory.'
        )
    url = credentials.get_variable(variable_name) or (variables or {}).get(variable_name)
    if not isinstance(url, str):
        raise InputError(
            f"--notify (notify=): {variable_name} holds no URL. Set it in the environment, in .env or in the notebook."
        )
    import apprise

    # A service's error message may contain a token without the rest of the URL.
    for secret in (url.strip(), *re.findall(r"[\w%-]{16,}", url)):
        credentials.register_secret(secret, variable_name)
    client = apprise.Apprise()
    if not client.add(url.strip()):
        raise InputError(
            f"--notify (notify=): {variable_name} is not a valid Apprise URL. See Apprise's list of URL formats."
        )
    if len(client) > 1:
        raise InputError(
            f"--notify (notify=): {variable_name} holds several URLs. Use one variable per URL, and repeat --notify."
        )
    return client
