"""HMAC signatures that distinguish the values that this user stored on this machine from those of a copied store."""

import functools
import hmac
import json
import secrets
from pathlib import Path

import filelock

KEY_FILE_NAME = "agsdk_secret"
_KEY_BYTES = 32
_LOCK_TIMEOUT_SECONDS = 10


class Signer:
    """Signs stored values with a key in Jupyter's per-user data directory, outside any project."""

    @functools.cached_property
    def _key(self) -> bytes:
        from jupyter_core.paths import jupyter_data_dir  # Imported lazily: most scripts sign nothing.

        return _load_key(Path(jupyter_data_dir()) / KEY_FILE_NAME)

    def sign(self, *parts: object) -> str:
        """Return the HMAC of `parts`, which must be JSON values. The first is a label for the type of value."""
        return hmac.new(self._key, json.dumps(parts, sort_keys=True).encode(), "sha256").hexdigest()

    def verify(self, signature: object, *parts: object) -> bool:
        """Return True if `signature` is what `sign` returns for `parts`."""
        return signature == self.sign(*parts)


@functools.cache
def _load_key(path: Path) -> bytes:
    """Return the key in `path`, creating it on first use.

    If the file cannot be created, return a random key, so that signatures are valid in this process only.
    """
    try:
        if not _has_key(path):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with filelock.FileLock(path.with_suffix(".lock"), timeout=_LOCK_TIMEOUT_SECONDS):
                if not _has_key(path):
                    path.touch(mode=0o600)
                    path.write_bytes(secrets.token_bytes(_KEY_BYTES))
        return path.read_bytes()
    except OSError:
        return secrets.token_bytes(_KEY_BYTES)


def _has_key(path: Path) -> bool:
    return path.is_file() and path.stat().st_size >= _KEY_BYTES
