"""A filter for reasoning whose signature is no longer valid.

Claude's signature covers the reasoning and the whole request prefix, and Claude rejects it if that prefix changes.
Each reasoning part therefore stores a hash of its prefix, and is resent only while the hash matches. Compaction,
a change of tools or instructions, or an evicted attachment then drops the old reasoning instead of failing the request.
"""

import hashlib
import json
from dataclasses import replace

from agsdk_notebook.messages import Message, Part, Reasoning, Request
from agsdk_notebook.store.serialization import encode_message

#: The `provider_data` key of the hash. The key and the hash are stored, so neither may change.
_PREFIX_HASH_TAG = "follows"


class ReasoningSignatureFilter:
    """Removes stale reasoning from one request, and adds prefix hashes to the reasoning of its reply."""

    def __init__(self, request: Request, provider_tag: str) -> None:
        tools = [(tool.name, tool.description, tool.parameters) for tool in request.tools]
        self._prefix_hasher = hashlib.sha256(json.dumps([provider_tag, request.system_prompt, tools]).encode())
        #: The request without the reasoning whose prefix has changed.
        self.filtered_request = replace(request, messages=tuple(map(self._filter_message, request.messages)))

    def add_prefix_hashes(self, reply: Message) -> Message:
        """Return `reply` with the hash of `filtered_request` on each signed reasoning part."""

        def add_hash(part: Part) -> Part:
            if isinstance(part, Reasoning) and part.provider_data:
                return replace(part, provider_data={**part.provider_data, _PREFIX_HASH_TAG: self._compute_hash(part)})
            return part

        return Message(reply.role, tuple(map(add_hash, reply.parts)))

    def _filter_message(self, message: Message) -> Message:
        """Return `message` without stale reasoning, and append the result to the hashed prefix."""
        valid_parts = tuple(
            part
            for part in message.parts
            if not isinstance(part, Reasoning) or part.provider_data.get(_PREFIX_HASH_TAG) == self._compute_hash(part)
        )
        filtered_message = Message(message.role, valid_parts)
        encoded_message = encode_message(filtered_message, lambda media: media.digest)
        self._prefix_hasher.update(json.dumps(encoded_message, sort_keys=True).encode())
        return filtered_message

    def _compute_hash(self, reasoning: Reasoning) -> dict[str, str]:
        """Hash the current prefix and `reasoning` itself, since redacting its text also invalidates the signature."""
        signatures = {tag: data for tag, data in reasoning.provider_data.items() if tag != _PREFIX_HASH_TAG}
        hasher = self._prefix_hasher.copy()
        hasher.update(json.dumps([reasoning.text, signatures], sort_keys=True).encode())
        return {"hash": hasher.hexdigest()[:32]}
