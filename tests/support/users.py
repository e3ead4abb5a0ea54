"""Simulation of several users who share one store."""

from pathlib import Path


def switch_user(monkeypatch, user):
    """Make the sessions and kernels that start after this call use the signing key of `user`."""
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(Path(f"data-of-{user}").absolute()))
