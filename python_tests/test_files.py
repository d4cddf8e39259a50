import errno
from pathlib import Path

import pytest

from sat_ext.files import write_file


def test_the_file_is_written_with_its_folder_and_nothing_else(tmp_path):
    path = tmp_path / "new" / "results.json"
    write_file(path, b"whole")
    assert path.read_text() == "whole" and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, error):
    def fail(path, contents):
        path.write_text("ne")
        raise error

    path = tmp_path / "results.json"
    path.write_text("old")
    monkeypatch.setattr(Path, "write_bytes", fail)
    with pytest.raises(type(error)) as caught:
        write_file(path, b"new")
    assert getattr(caught.value, "filename", str(path)) == str(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
