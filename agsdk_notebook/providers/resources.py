"""The credentials, connections and caches that all model clients of a workspace share."""

import asyncio
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import Self

from agsdk_notebook.credentials import Credentials
from agsdk_notebook.messages import Json
from agsdk_notebook.providers.batch_limits import BatchLimits
from agsdk_notebook.providers.http import HttpSessionPool
from agsdk_notebook.providers.local.manager import LocalModelManager
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.rate_limit.limiter import RateLimiter
from agsdk_notebook.providers.rate_limit.limits import RetryLimits


@dataclass(frozen=True)
class ProviderResources:
    credentials: Credentials
    http_sessions: HttpSessionPool = field(default_factory=HttpSessionPool)
    local_models: LocalModelManager = field(default_factory=LocalModelManager)
    rate_limiters: dict[tuple[str, int], RateLimiter] = field(default_factory=dict)
    #: By model and path, the response to a capability probe and its expiry time (`time.monotonic`).
    server_info_cache: dict[tuple[Model, str], tuple[Json, float]] = field(default_factory=dict)
    #: pydantic-ai's model objects, by model name and event loop.
    pydantic_ai_models: dict[tuple[str, object], AbstractAsyncContextManager[object]] = field(default_factory=dict)
    retry_limits: RetryLimits = field(default_factory=RetryLimits)
    batch_limits: BatchLimits = field(default_factory=BatchLimits)
    #: If requests are disabled, the reason and the remedy.
    offline_reason: str = ""

    def get_rate_limiter(self, model: Model) -> RateLimiter:
        """Return the rate limiter for `model` and its API key, since providers apply quotas per key and model."""
        secret_values = tuple(map(self.credentials.get_variable, (*model.key_variables, *model.secret_variables)))
        return self.rate_limiters.setdefault((model.provider_tag, hash(secret_values)), RateLimiter(self.retry_limits))

    def with_keys(self, keys: dict[str, str]) -> Self:
        """Return a copy whose credentials include `keys`. Connections and caches remain shared."""
        return replace(self, credentials=self.credentials.with_keys(keys))

    async def close(self) -> None:
        """Stop the local model server and close the running loop's HTTP clients."""
        await self.http_sessions.close()
        self.local_models.stop()
        for key in [key for key in self.pydantic_ai_models if key[1] is asyncio.get_running_loop()]:
            async with self.pydantic_ai_models.pop(key):  # `__aexit__` closes the model's HTTP client.
                pass
