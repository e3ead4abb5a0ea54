"""A signed key-value store in the `marks` table, for decisions that outlast a kernel, such as approvals."""

import hashlib
import json

from agsdk_notebook.messages import Json
from agsdk_notebook.store.database import Store


def make_key(*parts: object) -> str:
    """Hash `parts` into a key. A caller that changes its `parts` loses the values that it has stored."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def get_value(store: Store, key: str) -> Json | None:
    """Return the dict under `key`, which may be empty, or None if `key` is absent."""
    return get_signed_value(store, key)[0]


def get_signed_value(store: Store, key: str) -> tuple[Json | None, bool]:
    """Return the value under `key`, or None, and whether this user stored it on this machine."""
    store.flush()
    rows = store.query("SELECT coalesce(data, '{}'), signature FROM marks WHERE key = ?", key)
    if not rows:
        return None, False
    text, signature = rows[0]
    return dict(store.loads(text)), store.signer.verify(signature, "mark", key, text)


def set_value(store: Store, key: str, **data: object) -> None:
    """Queue a write of `data`, redacted and signed. Its keywords become stored JSON keys."""
    text = store.dumps(data)
    signature = store.signer.sign("mark", key, text)
    store.defer_write(("mark", key), "REPLACE INTO marks VALUES (?, ?, ?)", key, text, signature)


def delete_value(store: Store, key: str) -> None:
    store.defer_write(("mark", key), "DELETE FROM marks WHERE key = ?", key)
