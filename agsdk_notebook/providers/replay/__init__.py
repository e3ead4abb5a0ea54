"""Replay: cache keys, and lookups in the store and in the record file."""
