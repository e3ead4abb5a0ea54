"""Cleanup of the runtime's scratch directories."""

from agsdk_notebook.runtime.process import ScratchDirectory


def test_cleanup_does_not_follow_a_lock_file_name_to_the_parent_directory(tmp_path):
    runtimes_directory = tmp_path / "store/runtimes"
    runtimes_directory.mkdir(parents=True)
    (runtimes_directory / "...lock").touch()  # Its stem is "..".
    database_path = tmp_path / "store/store.db"
    database_path.touch()
    ScratchDirectory(runtimes_directory).remove()
    assert database_path.exists()
