"""The `webhook` event source: its route, its secret and its example `curl` command."""

import json
import re
import shlex
import sys
from secrets import token_hex
from typing import Any

from agsdk_notebook.arguments import check_arguments
from agsdk_notebook.credentials import Credentials
from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.template import Placeholder
from agsdk_notebook.triggers import state
from agsdk_notebook.triggers.sources import webhook_request
from agsdk_notebook.triggers.sources.base import EventSink, EventSource
from agsdk_notebook.triggers.sources.webhook_request import SECRET_HEADER, is_credential_header
from agsdk_notebook.triggers.sources.webhook_server import WebhookServer


def build_shell_substitution(module: str, function: str, *arguments: object) -> str:
    """Return a `$(…)` expression that prints `module.function(*arguments)`, to keep a secret out of cell outputs."""
    code = f"import sys, {module} as m; print(m.{function}(*sys.argv[1:]))"
    return f"$({shlex.join([sys.executable, '-c', code, *map(str, arguments)])})"


class WebhookSource(EventSource):
    """Fires for each accepted POST to `path`. Implements `WebhookRoute`."""

    kind = "webhook"
    placeholder_names = ("body", "headers")
    is_untrusted = True

    @check_arguments
    def __init__(
        self,
        path: str,
        credentials: Credentials,
        *,
        secret: str | None = None,
        secret_env: str | None = None,
        open: bool = False,
        host: str | None = None,
        port: int | None = None,
    ) -> None:
        if not re.fullmatch(r"/[\w.~/-]*", path, re.ASCII) or {".", ".."} & set(path.split("/")):
            raise InputError(f"The webhook path must be a URL path such as /triggers/issue, got {path!r}.")
        if port is not None and port not in range(65536):
            raise InputError(f"--port (port=) must be 1 to 65535, or 0 for any free port, got {port!r}.")
        if open and (secret or secret_env):
            raise InputError("--open (open=) cannot be combined with --secret-env (secret_env=). Remove one of them.")
        if secret_env is not None:
            if not re.fullmatch(r"[A-Za-z_]\w*", secret_env):
                raise InputError("--secret-env (secret_env=) must be the name of a variable, not the secret itself.")
            if (secret := credentials.find_key(secret_env)) is None:
                raise InputError(f"{secret_env} is not set. Set it in the environment or in .env.")
        self.path = path.rstrip("/") or "/"
        self.host = host or "127.0.0.1"
        self.port = port
        self.secret = credentials.register_secret(secret.strip(), "a webhook secret") if secret else None
        self._is_open = open
        if open:
            self.secret_status = "open"
        elif secret:
            self.secret_status = "secret set"
        else:
            self.secret_status = "generated secret"
        self.secret_shell_expression = f"${secret_env or 'SECRET'}"
        if secret_env and (env_file := credentials.find_env_file(secret_env)):
            self.secret_shell_expression = build_shell_substitution("dotenv", "get_key", env_file, secret_env)
        self._server: WebhookServer | None = None

    @property
    def url(self) -> str:
        """The webhook's URL, with loopback in place of a wildcard host. Only the path until the source is opened."""
        if not self._server:
            return self.path
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        if ":" in host:
            host = f"[{host}]"
        return f"http://{host}:{self._server.port}{self.path}"

    @property
    def description(self) -> str:
        return f"POST {self.url} ({self.secret_status})"

    @property
    def curl_command(self) -> str:
        """An example request whose body has each field that the prompt uses."""
        body: Json = {}
        for placeholder in self.trigger.placeholders:
            if placeholder.name == "body":
                node = body
                for key in placeholder.path:
                    node = node.setdefault(str(key), {})
        body_json = json.dumps(body).replace(": {}", ': "example"')
        secret_option = f' -H "{SECRET_HEADER}: {self.secret_shell_expression}"' if self.secret else ""
        return f"curl {self.url}{secret_option} -H 'Content-Type: application/json' -d {shlex.quote(body_json)}"

    @property
    def warnings(self) -> list[str]:
        return ["This webhook is open: anyone who can reach its port can spend your tokens."] if self._is_open else []

    def find_conflict(self, other: EventSource) -> str | None:
        return f"the path {self.path}" if isinstance(other, WebhookSource) and other.path == self.path else None

    def supports_placeholder(self, placeholder: Placeholder) -> bool:
        is_credential = placeholder.name == "headers" and any(
            is_credential_header(str(key)) for key in placeholder.path
        )
        return super().supports_placeholder(placeholder) and not is_credential

    def create_test_event(self, data: Any) -> Json:
        return webhook_request.build_event({} if data is None else data, {})

    async def open(self, trigger: EventSink) -> None:
        self.trigger = trigger
        if self.secret is None and not self._is_open:
            self.secret = self._load_or_generate_secret(trigger)
        self._server = await WebhookServer.register_route(self)

    async def close(self) -> None:
        if self._server:
            await self._server.unregister_route(self)

    def _load_or_generate_secret(self, trigger: EventSink) -> str:
        """Return the secret from its file, generating it if needed, and make the `curl` command read that file."""
        secret_path = state.get_secret_path(trigger.workspace.store, *trigger.inbox.key)
        with trigger.workspace.store.translate_errors():
            if not secret_path.exists() or not secret_path.read_text().strip():
                secret_path.touch(mode=0o600)
                secret_path.write_text(token_hex(24))
            secret = secret_path.read_text().strip()
        self.secret_shell_expression = f"$(cat {shlex.quote(secret_path.absolute().as_posix())})"
        return trigger.workspace.credentials.register_secret(secret, "a webhook secret")
