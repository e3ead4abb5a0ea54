"""The rules that decide which strings are secrets. `redaction` applies them."""

import argparse
import dataclasses
import itertools
import os
import re
from collections import deque
from collections.abc import Iterator
from types import MappingProxyType, SimpleNamespace
from typing import Any
from urllib.parse import unquote

#: A secret's value, and the name under which its redaction is reported.
NamedSecret = tuple[str, str]
_Container = dict[Any, Any] | list[Any] | tuple[Any, ...]

# Patterns for names, which are matched in upper case.
_PASSWORD_WORDS = r"PASSWORD|PASSWD|PASSPHRASE"
_SECRET_WORDS = r"SECRET|TOKEN|CREDENTIALS?|(API|ACCESS|PRIVATE|SECRET)_?KEY|(^|_)(PASS|PAT|PW)|_PWD"
_SECRET_VARIABLE = re.compile(rf"({_PASSWORD_WORDS})(_|\d*$)|({_SECRET_WORDS})_?\d*$")
#: Stricter than _SECRET_VARIABLE, because `token` and `password_changed_at` are common column names.
_SECRET_FIELD = re.compile(rf"(?!^TOKEN$)({_PASSWORD_WORDS}|{_SECRET_WORDS})_?\d*$")
#: These may also name a column, a region or a model, so the value decides.
_AMBIGUOUS_NAME = re.compile(
    rf"({_PASSWORD_WORDS}|{_SECRET_WORDS})_|^TOKEN$|KEYS?(_|\d*$)|(^|_)(AUTH|AUTHORIZATION|SALT)$"
)
#: A model has to pass a pagination token back to the tool that returned it.
_NON_SECRET_NAME = re.compile(
    r"_(FILE|PATH|DIR|NAME|URL|URI|ENDPOINT|TYPE|HEADER|ENV|VAR|LIMIT|EXPIRY)$|(NEXT|PAGE|CONTINUATION)_?TOKEN$"
)
_WEBHOOK_NAME = re.compile(r"HOOK|NOTIF|APPRISE")
#: IPython keeps each cell's source under such a name.
_INPUT_HISTORY_NAME = re.compile(r"_i+\d*")

# Patterns for values.
_LABEL = re.compile(r"[A-Za-z][a-z]*([-_ ./]([A-Za-z][a-z]*|v?\d{1,4}[a-z]?))*|[A-Z_]+|[\d.]+")
_WORDS = re.compile(r"[A-Za-z][a-z]*([-_ .][A-Za-z][a-z]*)*|[A-Z_]+|[\d.]{,7}")
_PATH = re.compile(r"(~|\.\.?|[A-Za-z]:)[/\\].*|/[a-z_.-]+(/[\w.-]+)+/?|[\w./\\-]+\.(json|pem|key|p12|txt|ya?ml)")
#: A date, an SQL type such as varchar(255), a tokenizer's <eos> or [MASK], or an f-string's field.
_NON_SECRET_VALUE = re.compile(r"\d{4}-\d\d-\d\d(T[\d:.+Z-]+)?|\w+\([\d,]+\)|<.*>|\[\w+\]|\{[^{} ]*\}")
_ALPHANUMERIC_RUN = re.compile(r"[A-Za-z0-9]{12,}")
_WORD_OR_NUMBER = re.compile(r"[a-z]*([A-Z][a-z]+)*|[A-Z]+|\d+")
_AUTHORIZATION_SCHEME = re.compile(r"^(?:Bearer|Basic|Token) ")
_PASSWORD_IN_SETTINGS = re.compile(r"(?i)(?:^|[;&?\s])(?:password|pwd|accountkey|sharedaccesskey)=([^;&\s]+)")

# Patterns for URLs.
_URL = re.compile(r"""\b(?P<scheme>[a-z0-9+]{1,30}+)://(?P<authority>[^\s/?#,"'<>]*)(?P<path>[^\s,"'<>]*)""")
#: In compact JSON, `",` ends a URL with a port before the next field's email address.
_PASSWORD_IN_URL = re.compile(r'://[^/\s:@]*:((?:(?!",)[^/\s])+)@')
#: Apprise has hundreds of schemes, so this lists the schemes that are not notification services.
_DATA_SCHEME = re.compile(
    r"(https?|wss?|s?ftps?|file|ssh|git|unix|tcp|s3a?|gc?s|az|abfss?|wasbs?|hdfs|hf|vscode"
    r"|sqlite|duckdb|postgres(ql)?|mysql|mssql|oracle|snowflake|bigquery|mongodb|rediss?)(\+\w+)?"
)
#: Self-hosted Mattermost and Rocket.Chat servers use the path /hooks/.
_WEBHOOK_URL = re.compile(
    r"https?://(hooks\.(slack|zapier)\.com|api\.telegram\.org|maker\.ifttt\.com|[^/]+\.webhook\.office\.com"
    r"|outlook\.office\.com/webhook|(\w+\.)?discord(app)?\.com/api(/v\d+)?/webhooks|[^/]+/hooks)/"
)
_URL_TOKEN = re.compile(r"[\w%-]{16,}")
_TOKEN_PARAMETER = re.compile(r"(?i)[?&](?:sig|(?:access_)?token|(?:api_?)?key)=([\w%.-]{16,})")

# Patterns for source code and output.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]{1,80}+)["']?\]?[ \t]*+[=:][ \t]*+"""
    r"""(?:b?["'](?P<quoted>(?:\w+ )?[^"'\s]{1,4000}+)["']"""
    r"""|(?P<unquoted>(?:Bearer |Basic )?[\w+/.~-]{12,4000}+=*+)(?![^\s,;&}"'\\]))"""
)
_STRING_LITERAL = re.compile(r"""["'](?=[^"'\n]{0,4000}?(?:;|://))([^"'\n]{1,4000})""")
_FORMAT_FIELD = re.compile(r"\{[^{} ]*\}")
#: `find_in_match` finds the secrets in a match of any of these.
TEXT_PATTERNS = (_ASSIGNMENT, _STRING_LITERAL, _URL)

_NUMBER_TYPES = (int, float, bool, type(None))
_SCALAR_TYPES = (str, bytes, *_NUMBER_TYPES)
_MAX_SEARCHED_VALUES = 10_000
_MAX_SECRET_CHARACTERS = 5000
#: A large container holds data, and would use up _MAX_SEARCHED_VALUES before nested settings are reached.
_MAX_ITEMS_PER_CONTAINER = 1000


def is_distinctive(secret: str) -> bool:
    """Return False for a word such as "postgres" or "not-needed", whose redaction would corrupt ordinary text."""
    return len(secret) >= 12 or (len(secret) >= 6 and not _WORDS.fullmatch(secret))


def find_in_variable(name: str, value: str) -> Iterator[NamedSecret]:
    """Yield the secrets in the environment variable `name`: its whole `value`, or the credentials inside it."""
    if _SECRET_VARIABLE.search(name.upper()):
        is_secret = is_distinctive(value)
    else:
        is_secret = bool(_AMBIGUOUS_NAME.search(name.upper())) and len(value) >= 12 and not _LABEL.fullmatch(value)
    if is_secret and not _is_exempt(name.upper(), value):
        yield value, name
    yield from _find_in_connection_string(name, value, may_be_apprise=True)


def find_in_source(source: str) -> Iterator[NamedSecret]:
    """Yield the secrets in Python `source`.

    They include all that a search of `source` as output finds, so each line that a model saw redacted can be restored.
    """
    for pattern in TEXT_PATTERNS:
        for match in pattern.finditer(source):
            yield from find_in_match(match, may_be_data=False)


def find_in_match(match: re.Match[str], *, may_be_data: bool) -> Iterator[NamedSecret]:
    """Yield the secrets in a `match` of one of TEXT_PATTERNS. With `may_be_data`, `token` and `key` are columns."""
    if match.re is not _ASSIGNMENT:
        # An f-string's field is not a password.
        yield from _find_in_connection_string("", _FORMAT_FIELD.sub("", match[0].lstrip("\"'")))
    elif value := match["quoted"]:
        value = _FORMAT_FIELD.sub("", value) if "://" in value else value
        yield from _find_in_field(match["name"], value, may_be_data=may_be_data)
    elif _looks_random(match["unquoted"]):
        # As in YAML or a .env file. Any other unquoted value may be a variable or a type.
        yield from _find_in_field(match["name"], match["unquoted"], may_be_data=True)


def find_in_values(variables: dict[str, Any]) -> Iterator[NamedSecret]:
    """Yield the secrets in `variables` and in the containers inside them, without calling any property.

    The search is breadth first and bounded. Lists come last, and the keys inside them count as column names.
    """
    settings: deque[tuple[str, _Container]] = deque([("", variables)])
    rows: deque[tuple[str, _Container]] = deque()
    remaining = _MAX_SEARCHED_VALUES
    while (settings or rows) and remaining > 0:
        is_row = not settings
        queue = rows if is_row else settings
        container_name, container = queue.popleft()
        holds_secrets = _SECRET_FIELD.search(re.sub("(?<!S)S$", "", _normalize_name(container_name)))
        items = dict.items(container) if isinstance(container, dict) else enumerate(container)
        # Copied in one step, since another thread may be changing the container.
        entries = list(itertools.islice(items, None if container is variables else _MAX_ITEMS_PER_CONTAINER))
        remaining -= len(entries)
        # A text in a list has no name, so only the list's name can make it a secret.
        ignored_types = _NUMBER_TYPES if holds_secrets or isinstance(container, dict) else _SCALAR_TYPES
        for key, value in [entry for entry in entries if type(entry[1]) not in ignored_types]:
            name = key if type(key) is str else ""
            if type(value) in (str, bytes):
                if len(value) >= _MAX_SECRET_CHARACTERS or _INPUT_HISTORY_NAME.fullmatch(name):
                    continue
                text = value if type(value) is str else value.decode(errors="replace")
                if name:
                    # In a dict, `key` is usually an identifier, such as that of an S3 object.
                    is_identifier = name.upper() == "KEY" and container is not variables and not text.startswith("sk-")
                    yield from _find_in_field(name, text, may_be_data=is_row or is_identifier)
                if holds_secrets and _looks_random(text) and "://" not in text:
                    yield from _find_in_field(container_name, text, is_secret_name=True)
            elif type(value) in (list, tuple):
                rows.append((name, value))
            elif fields := _get_fields(value):
                (rows if len(fields) > _MAX_ITEMS_PER_CONTAINER else queue).append((name, fields))


def _get_fields(value: Any) -> dict[Any, Any] | None:
    """Return the items of a mapping or the attributes of a settings object, and None for any other value."""
    value_type = type(value)
    if issubclass(value_type, dict):
        fields: dict[Any, Any] = value
        return fields
    # Other mappings are not read, because one such as a shelf or an HDF5 file loads each item.
    if value_type is MappingProxyType or value_type.__name__ == "CaseInsensitiveDict":
        return dict(itertools.islice(value.items(), _MAX_ITEMS_PER_CONTAINER + 1))
    if issubclass(value_type, tuple) and hasattr(value_type, "_fields"):
        return dict(zip(value._fields, value, strict=False))
    is_namespace = issubclass(value_type, SimpleNamespace | argparse.Namespace)
    if is_namespace or dataclasses.is_dataclass(value_type) or hasattr(value_type, "__pydantic_fields__"):
        return getattr(value, "__dict__", None)
    return None


def _normalize_name(name: str) -> str:
    return name.upper().replace("-", "_")


def _looks_random(text: str) -> bool:
    """Return whether `text` has 12 consecutive letters and digits that are neither words nor a number."""
    return not all(map(_WORD_OR_NUMBER.fullmatch, _ALPHANUMERIC_RUN.findall(text)))


def _is_exempt(normalized_name: str, value: str) -> bool:
    """Return whether `value` is a path, or `normalized_name` is that of a setting or a pagination token."""
    return bool(_NON_SECRET_NAME.search(normalized_name) or _PATH.fullmatch(value)) or os.path.exists(value)


def _find_in_field(
    name: str, text: str, *, may_be_data: bool = False, is_secret_name: bool = False
) -> Iterator[NamedSecret]:
    """Yield the secrets in the Python value `text`, whose `name` is weaker evidence than an environment variable's."""
    value = _AUTHORIZATION_SCHEME.sub("", text)
    normalized_name = _normalize_name(name)
    is_prose = " " in value and not value.startswith("-----BEGIN ")
    is_header = value != text and normalized_name.endswith("AUTHORIZATION")
    if is_secret_name or is_header or _SECRET_FIELD.search(normalized_name):
        is_secret = is_distinctive(value) and not _NON_SECRET_VALUE.fullmatch(value)
    else:
        is_secret = not may_be_data and bool(_AMBIGUOUS_NAME.search(normalized_name)) and _looks_random(value)
    if is_secret and not is_prose and not _is_exempt(normalized_name, value):
        yield value, name
    if is_prose and "\n" in value:
        yield from _find_in_urls("", _FORMAT_FIELD.sub("", value))
    else:
        yield from _find_in_connection_string("" if is_prose or may_be_data else name, value)


def _find_in_connection_string(name: str, text: str, *, may_be_apprise: bool = False) -> Iterator[NamedSecret]:
    """Yield the credentials in the URLs and the `Pwd=…;` settings of `text`."""
    yield from _find_in_urls(name, text, may_be_apprise=may_be_apprise)
    for password in filter(is_distinctive, _PASSWORD_IN_SETTINGS.findall(text)):
        yield password, f"the password in {name or 'a connection string'}"


def _find_in_urls(name: str, text: str, *, may_be_apprise: bool = False) -> Iterator[NamedSecret]:
    """Yield the passwords and token parameters of the URLs in `text`, and each notification URL with its tokens.

    With `may_be_apprise`, a URL with an unknown scheme is a notification URL.
    """
    if "://" not in text:
        return
    for password in _PASSWORD_IN_URL.findall(text):
        # Between its delimiters even a plain word is a password.
        for secret in (f":{password}@", *filter(is_distinctive, {password, unquote(password)})):
            yield secret, f"the password in {name or 'a URL'}"
    for url in _URL.finditer(text):
        is_apprise = may_be_apprise and not _DATA_SCHEME.fullmatch(url["scheme"])
        is_notification = is_apprise or _WEBHOOK_URL.match(url[0]) or _WEBHOOK_NAME.search(name.upper())
        if is_notification and (tokens := _find_notification_tokens(url)):
            for secret in (url[0], *tokens):
                yield secret, name or "a notification URL"
        for token in filter(_looks_random, _TOKEN_PARAMETER.findall(url["path"])):
            yield token, f"the token in {name or 'a URL'}"


def _find_notification_tokens(url: re.Match[str]) -> list[str]:
    """Return the random-looking segments of a webhook or Apprise URL, with which anyone can post."""
    # Apprise puts tokens in the user and hostname positions. A password is found separately.
    user, _, hostname = url["authority"].rpartition("@")
    searched_parts = [user.partition(":")[0], "" if "." in hostname else hostname, url["path"]]
    return list(filter(_looks_random, _URL_TOKEN.findall(" ".join(searched_parts))))
