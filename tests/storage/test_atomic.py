import pytest

from malus.errors import FileError
from malus.storage.atomic import atomic_write


def test_the_file_appears_only_at_the_end(tmp_path):
    path = tmp_path / "résultat.h5"
    with atomic_write(path) as temporary:
        temporary.write_text("new")
        assert not path.exists()
        assert temporary.suffix == ".h5"
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new"]


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
def test_a_failure_keeps_the_old_file(tmp_path, failure):
    path = tmp_path / "a.h5"
    path.write_text("old")
    with pytest.raises(failure), atomic_write(path, overwrite=True) as temporary:
        temporary.write_text("half")
        raise failure
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    path = tmp_path / "a.h5"
    with pytest.raises(FileError, match="--overwrite"), atomic_write(path):
        path.write_text("theirs")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["theirs"]


def test_a_full_disk_names_the_destination(tmp_path):
    with pytest.raises(FileError, match=r"a\.h5: .*No space"), atomic_write(tmp_path / "a.h5"):
        raise OSError(28, "No space left on device")


def test_a_folder_is_never_replaced(tmp_path):
    with pytest.raises(FileError, match="is a folder"):
        atomic_write(tmp_path, overwrite=True).__enter__()
