"""Rendering of notebook values for a model: bounded in size, redacted and deterministic.

The rendered text is hashed into replay keys. A change to its wording or to a size limit invalidates users' caches.
"""
