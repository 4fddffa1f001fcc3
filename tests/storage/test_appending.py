import errno
import shutil

import h5py
import numpy as np
import pytest

from malus.errors import FileError
from malus.storage import recording
from malus.storage.appending import Appender, create_recording
from malus.storage.ordered import OrderedFile
from malus.storage.recording import ArraySpec, Header, StoredRecording

SHAPE = (6, 10)
ROW = dict.fromkeys(recording.FRAME_COLUMNS)


def frame(index):
    return np.full(SHAPE, index + 1, np.uint16)


def add(file, start, count):
    for index in range(start, start + count):
        file.add("", ROW | {"frame_id": index, "arrival_ns": 1}, {"raw": frame(index)})
    file.commit(recording.OPEN, {})


def frames_in(path):
    """Read by h5py alone, which would give zeros for a frame that its index had lost."""
    with h5py.File(path) as file:
        count = len(file["raw"])
        assert {len(file[name]) for name in (*ROW, "frame")} == {count}
        np.testing.assert_array_equal(file["frame_id"], np.arange(count))
        np.testing.assert_array_equal(file["raw"][:, -1, -1], np.arange(count) + 1)
    return count


@pytest.fixture
def path(tmp_path):
    create_recording(tmp_path / "a.h5", Header(ArraySpec(SHAPE, "uint16"), {}), False)
    return tmp_path / "a.h5"


def test_the_file_is_whole_after_every_single_write(path, monkeypatch):
    """The index of chunks gets a second level at 65 frames, and a third near 3,650."""
    put, seen = OrderedFile._put, []

    def put_and_look(self, offset, data):
        put(self, offset, data)
        if offset < self._committed:
            seen.append(frames_in(shutil.copy(path, path.with_name("killed.h5"))))

    with Appender(path) as file:
        done = 0
        for count, watched in [(1, 1), (62, 1), (3, 1), (60, 1), (3470, 0), (40, 1), (80, 1)]:
            monkeypatch.setattr(OrderedFile, "_put", put_and_look if watched else put)
            add(file, done, count)
            assert set(seen) == ({done, done + count} if watched else set())
            done, seen[:] = done + count, []
    assert b"TREE\x01\x02" in path.read_bytes()


@pytest.mark.parametrize("room", [0, 100, 3000, 9000, 40_000])
def test_a_full_disk_keeps_what_was_committed(path, monkeypatch, room):
    put = OrderedFile._put

    def limited(self, offset, data):
        if offset + len(data) > limit:
            raise OSError(errno.ENOSPC, "No space left on device")
        put(self, offset, data)

    with Appender(path) as file:
        add(file, 0, done := 10)
        limit = path.stat().st_size + room
        monkeypatch.setattr(OrderedFile, "_put", limited)
        with pytest.raises(OSError, match="No space"):
            while True:
                add(file, done, 7)
                done += 7
    limit = path.stat().st_size
    with Appender(path) as file:
        file.commit("failed: full", {"write_failed": 7})
    assert frames_in(path) == done
    assert StoredRecording(path).flaws == "failed: full; 7 lost (7 write_failed)"


def test_a_missing_frame_is_an_error_and_not_zeros(path):
    with Appender(path) as file:
        add(file, 0, 2)
    with h5py.File(path, "r+") as file:
        for name in (*ROW, "raw"):
            file[name].resize(3, 0)
    with pytest.raises(FileError, match="damaged"):
        StoredRecording(path).read(2)


def test_a_newer_version_is_refused(path):
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = recording.VERSION + 1
    with pytest.raises(FileError, match="newer Malus"):
        StoredRecording(path)
