"""`Model`: a model's name and settings, and the protocol, base URL and API key that are derived from them."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from agsdk_notebook.credentials import Credentials
from agsdk_notebook.errors import InputError, ModelError
from agsdk_notebook.messages import Json
from agsdk_notebook.providers import urls
from agsdk_notebook.providers.catalog import SDK_ENDPOINT, SERVICES, Api, ModelTraits, Service, get_model_traits
from agsdk_notebook.providers.request_params import SERVICE_TIER_FIELDS

SDK_ENDPOINT_LIMITATIONS = (
    "This config sets its own endpoint, so replay, prices, -m, --each and --while-busy are not supported, "
    "and after a change to the conversation the model gets the earlier turns as text."
)
_ORIGIN_PATTERN = re.compile(r"https?://[^/?]+")


@dataclass(frozen=True)
class Model:
    """A model and its settings. `parse_model` creates a validated instance."""

    provider_name: str
    name: str
    base_url: str | None = None
    key_env: str | None = None
    thinking: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    context_window: int | None = None
    api: Api | None = None
    #: Pairs of a header name and the variable that holds the header's value.
    headers: tuple[tuple[str, str], ...] = ()
    #: The name under which prices, the context window and traits are looked up, if not `name`.
    priced_as: str | None = None
    rpm: int | None = None
    tpm: int | None = None
    #: Further fields of each request's body, nested.
    params: Json = field(default_factory=dict, hash=False)
    #: A pydantic-ai model object, if the user passed one.
    instance: Any = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        # Record files hash this string, so its format must not change.
        if not self.uses_builtin_client:
            return self.name
        return f"{self.provider_name}/{self.name}" if self.name else self.provider_name

    @property
    def service(self) -> Service:
        return SERVICES.get(self.provider_name, SDK_ENDPOINT)

    @property
    def credential_scope(self) -> str:
        """The provider that may receive this model's API key and headers."""
        return f"pydantic-ai/{self.name.partition(':')[0]}" if self.protocol == "pydantic-ai" else self.provider_name

    @property
    def secret_variables(self) -> list[str]:
        header_variables = [variable for _, variable in self.headers]
        return [self.key_env, *header_variables] if self.key_env else header_variables

    @property
    def traits(self) -> ModelTraits:
        return get_model_traits(self.priced_as or self.name)

    @property
    def service_tier(self) -> str | None:
        """The service tier that `params` requests."""
        return next((str(self.params[name]).lower() for name in SERVICE_TIER_FIELDS if name in self.params), None)

    @property
    def replay_params(self) -> Json:
        """The `params` that are part of a replay key. The service tier does not affect the answer."""
        return {name: value for name, value in self.params.items() if name not in SERVICE_TIER_FIELDS}

    @property
    def is_local(self) -> bool:
        return self.provider_name == "local"

    @property
    def uses_builtin_client(self) -> bool:
        """Whether `Client` sends the requests. If not, the SDK's runtime sends them."""
        return self.service is not SDK_ENDPOINT

    def require_builtin_client(self, feature: str) -> None:
        """Raise an `InputError` that names `feature` if the model is the endpoint of an SDK config."""
        if not self.uses_builtin_client:
            raise InputError(
                f"{feature} is not available. {SDK_ENDPOINT_LIMITATIONS} "
                "Switch to another model with `%agent use MODEL` (`chat.use` in Python)."
            )

    @property
    def protocol(self) -> Api:
        if self.api:
            return self.api
        is_compatible_server = self.provider_name == "openai" and not self.uses_official_endpoint
        needs_chat_api = self.traits.is_chat_api_only and "chat" in self.service.apis
        return "chat" if is_compatible_server or needs_chat_api else self.service.apis[0]

    @property
    def uses_official_endpoint(self) -> bool:
        """Whether requests go directly to the provider, and not to a gateway or a self-hosted server."""
        default_origin = _ORIGIN_PATTERN.match(self.service.default_url)
        configured_origin = _ORIGIN_PATTERN.match(self._configured_url)
        return not default_origin or bool(configured_origin and configured_origin[0] == default_origin[0])

    @property
    def resolved_url(self) -> str:
        """The normalized base URL. Raises `InputError` if the URL is missing or invalid."""
        if self.protocol == "pydantic-ai":
            return str(getattr(self.instance, "base_url", None) or "")
        variable = self.service.url_variable
        if not self._configured_url:
            raise InputError(
                f"{self} needs a base URL. Set {variable} in the environment, "
                "or pass --base-url and --key-env (base_url= and key_env= in Python)."
            )
        url = urls.normalize_base_url(self._configured_url, self.provider_name, self.protocol)
        return urls.validate_url(url, urls.BASE_URL_SETTING if self.base_url else str(variable))

    @property
    def resolved_url_or_empty(self) -> str:
        """`resolved_url`, or "" if no URL is configured, which is valid for a replay."""
        return self.resolved_url if self._configured_url or self.protocol == "pydantic-ai" else ""

    @property
    def _configured_url(self) -> str:
        return self.base_url or os.environ.get(self.service.url_variable or "", "").strip() or self.service.default_url

    @property
    def provider_tag(self) -> str:
        """The key of the `provider_data` that may be sent back to this model only. It is stored with replies."""
        return f"{self.protocol} {'' if self.is_local else self.resolved_url} {self.name}"

    @property
    def mime_prefixes(self) -> tuple[str, ...]:
        """Prefixes of the supported MIME types. `detect_capabilities` may narrow them."""
        is_chat_api = self.protocol == "chat"
        prefixes = self.service.mime_prefixes
        if self.protocol not in ("gemini", "pydantic-ai") and not (is_chat_api and self.traits.supports_audio):
            prefixes = tuple(prefix for prefix in prefixes if not prefix.startswith("audio/"))
        if is_chat_api and self.provider_name == "anthropic":
            prefixes = tuple(prefix for prefix in prefixes if prefix.startswith("image/"))
        return prefixes

    @property
    def key_variables(self) -> tuple[str, ...]:
        """The variables that may hold the API key. A custom `base_url` never gets the provider's default key."""
        if self.key_env:
            return (self.key_env,)
        return () if self.base_url else self.service.key_variables

    def get_api_key(self, credentials: Credentials) -> str | None:
        """Return the API key, or None if it is optional and unset. Raise `ModelError` if it is missing or malformed."""
        api_key = credentials.find_key(*self.key_variables)
        is_required = self.key_env or (self.uses_official_endpoint and not self.headers)
        if api_key is None and self.key_variables and is_required:
            raise ModelError(f"{self} needs a key. {self.key_remedy}", is_systemic=True)
        if api_key and not re.fullmatch(r"[!-~]+", api_key):
            raise ModelError(
                f"The API key for {self} contains spaces or invalid characters. {self.key_remedy}", is_systemic=True
            )
        return api_key

    def resolve_headers(self, credentials: Credentials) -> dict[str, str]:
        """Return the custom headers with their values. Raise `ModelError` if a variable is unset or malformed."""
        headers = {}
        credentials.register_secret_variables(self.secret_variables)
        for name, variable in self.headers:
            value = credentials.find_key(variable)
            if value is None or not re.fullmatch(r"[ -~]+", value):
                problem = "is not set" if value is None else "contains a line break or invalid characters"
                remedy = f"Set it in the environment or in .env, or run `%agent key {variable}`."
                raise ModelError(f"{variable}, for the header {name}, {problem}. {remedy}", is_systemic=True)
            headers[name] = value
        return headers

    @property
    def key_remedy(self) -> str:
        """The sentence that tells the user how to set the API key."""
        if self.protocol == "pydantic-ai":
            return "Set the variables that pydantic-ai reads for this provider, in the environment."
        if not self.key_variables:
            return "Name the variable that holds the API key with --key-env VAR (key_env= in Python)."
        command = f"%agent key {self.key_env or self.provider_name}"
        return f"Set {self.key_variables[0]} in the environment or in .env, or run `{command}`."
