"""Persistence across kernels: the SQLite store and the shareable record file."""
