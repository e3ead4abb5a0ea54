"""The subdirectories of a store."""

import pytest

from agsdk_notebook import StoreError


@pytest.mark.parametrize("name", ["locks", "runtimes", "secrets"])
def test_symlinked_subdirectory_raises_store_error(session, tmp_path, name):
    store = session.workspace.store
    (store.ensure_directory() / name).symlink_to(tmp_path)
    with pytest.raises(StoreError, match="is a symbolic link"):
        store.ensure_directory(name)
