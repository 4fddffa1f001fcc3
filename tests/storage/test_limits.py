"""The limits in the docs, tried in a process that has 256 MiB to spare."""

import io
import json
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import cbor2
import cv2
import h5py
import numpy as np
import pytest
import scipy.io
import tifffile

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")

OVER = (10_000, 10_001)
"""Pixels."""
MATRICES = (4, 4, 4096, 8193)
"""Just over 2 GiB of float32."""
TINY = np.zeros((8, 8), np.uint8)


def png(path, shape):
    content = bytearray(cv2.imencode(".png", TINY)[1])
    content[16:24] = struct.pack(">II", *shape[::-1])
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)


def bmp(path, shape):
    content = bytearray(cv2.imencode(".bmp", TINY)[1])
    content[18:26] = struct.pack("<ii", *shape[::-1])
    path.write_bytes(content)


def tiff(path, tags, **options):
    tifffile.imwrite(path, TINY, metadata=None, **options)
    with tifffile.TiffFile(path, mode="r+") as file:
        for tag, value in tags.items():
            file.pages[0].tags[tag].overwrite(value)


def npy_header(shape, dtype):
    file, header = io.BytesIO(), {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue()


def npy(path, shape, dtype="u1"):
    """Whole, as a hole in the disk."""
    with path.open("wb") as file:
        file.truncate(file.write(npy_header(shape, dtype)) + np.prod(shape) * int(dtype[-1]))


def npz(path, content, declared=0):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("mosaic.npy", content)
        archive.filelist[0].file_size += declared


def mat(path, shape, dtype):
    scipy.io.savemat(path, {"mosaic": np.zeros((2,) * len(shape), dtype)})
    content = bytearray(path.read_bytes())
    content[160 : 160 + 4 * len(shape)] = np.array(shape, "<i4").tobytes()
    path.write_bytes(content)


def mat73(path, shape, dtype, padding):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("mosaic", shape[::-1], dtype, chunks=True)
        file["padding"] = np.zeros(padding, np.uint8)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\x02IM")


def declare(path, original, shapes):
    path.write_bytes(original.read_bytes())
    with h5py.File(path, "r+") as file:
        for name, shape in shapes.items():
            dtype = file.pop(name).dtype
            file.create_dataset(name, shape, dtype, chunks=True)


def message(path, **header):
    path.write_bytes(cbor2.dumps({"version": 1, "arrays": []} | header))


def plane(name, *shape):
    return {"name": name, "dtype": "bool", "shape": shape, "unit": "", "colormap": ""}


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def text(content):
    return lambda path: path.write_text(content)


def read_all(folder, writers):
    folder.mkdir()
    for name, write in writers.items():
        write(folder / name)
    command = [sys.executable, Path(__file__).with_name("capped.py"), folder]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_what_is_just_over_a_limit_is_refused_before_it_is_read(tmp_path, version1):
    dark, camera = version1 / "dark.h5", version1 / "camera.h5"
    size = {"ImageLength": OVER[0], "ImageWidth": OVER[1], "RowsPerStrip": OVER[0]}
    tiles = {"TileLength": 10_000, "TileWidth": 10_016}
    imagej = "ImageJ=1.5\nimages=99999999\nframes=99999999\n"
    with h5py.File(camera) as file:
        steps = [f"processed/{name}" for name in file["processed"]]
    cases = {
        "100 megapixels": {
            "small.png": lambda p: png(p, OVER),
            "small.bmp": lambda p: bmp(p, OVER),
            "small.tif": lambda p: tiff(p, size),
            "tiles.tif": lambda p: tiff(p, tiles, tile=(16, 16), compression="zlib"),
            "a.npy": lambda p: npy(p, OVER),
            "a.npz": lambda p: npz(p, npy_header(OVER, "u1"), 2**27),
            "small.mat": lambda p: mat(p, OVER, "u1"),
            "small-73.mat": lambda p: mat73(p, OVER, "u1", 10**5),
        },
        "2 GiB": {
            "mueller-a.npy": lambda p: npy(p, MATRICES, "<f4"),
            "mueller-a.npz": lambda p: npz(p, npy_header(MATRICES, "<f4"), 2**32),
            "mueller-a.mat": lambda p: mat(p, MATRICES, "f4"),
            "mueller-73.mat": lambda p: mat73(p, MATRICES, "f4", 2 * 10**6),
            "frames.h5": lambda p: declare(p, camera, {"raw": (1, 2**15, 2**15 + 1)}),
        },
        "16 GiB": {"dark-a.h5": lambda p: declare(p, dark, {"mean": (2**16, 2**16 + 1)})},
        "100,000,000 frames": {
            "rows.h5": lambda p: declare(p, camera, dict.fromkeys(steps, (10**8 + 1,)))
        },
        # Within the limits, but declared by a file that can't hold them.
        "too short": {
            "dark-b.h5": lambda p: declare(p, dark, {"mean": (2**16, 2**16)}),
            "few-rows.h5": lambda p: declare(p, camera, dict.fromkeys(steps, (10**8,))),
            "pages.mat": lambda p: mat73(p, (10**9, 20, 20), "u1", 1),
        },
        "cut short": {
            "cut.npy": lambda p: p.write_bytes(npy_header((9000, 9000), "<f8")),
            "cut.npz": lambda p: npz(p, npy_header((9000, 9000), "<f8")),
            "header.npz": lambda p: npz(p, b"\x93NUMPY\2\0\xff\xff\xff\xff" + bytes(2**23)),
            "pages.tif": lambda p: tifffile.imwrite(p, TINY, description=imagej, metadata=None),
        },
        "1 MiB": {"a.json": text("{}".ljust(2**20 + 1))},
        "256 KiB": {
            "long.yaml": text("a: b".ljust(2**18 + 1)),
            "repeated.yaml": text(f"a: [&a {'x' * 2**12}{', *a' * 63}]"),
        },
        "nest 16 deep": {"deep.yaml": text(f"a: {'[' * 16}{']' * 16}")},
        "20,000 values": {"aliases.yaml": text(f"a: [&a [{'x, ' * 199}]{', *a' * 99}]")},
        "at most 262144 bytes": {"long.cbor": lambda p: message(p, text="x" * 2**18)},
        "depth": {"deep.cbor": lambda p: message(p, deep=nested(16))},
        "frame is larger": {"frame.cbor": lambda p: message(p, arrays=[plane("a", 2**32 + 1)])},
    }
    results = read_all(tmp_path / "over", {n: w for c in cases.values() for n, w in c.items()})
    for cause, names in cases.items():
        for name in names:
            assert cause in str(results[name]["error"]), name
            assert name in results[name]["error"] or name.endswith("cbor")
            assert results[name]["bytes"] < 2**23, name


def test_well_within_the_limits_work_and_memory_grow_with_the_size(tmp_path):
    def image(n):
        return np.random.default_rng(0).integers(0, 4, (300 * n, 600), np.uint16)

    def pages(path, n):
        with tifffile.TiffWriter(path) as file:
            for _ in range(15 * n):
                file.write(TINY)

    states = [[1, 0, 0, 0]]
    writers = {
        "a.png": lambda p, n: cv2.imwrite(str(p), image(n)),
        "a.bmp": lambda p, n: cv2.imwrite(str(p), image(n).astype(np.uint8)),
        "a.tif": lambda p, n: tifffile.imwrite(p, image(n), compression="lzw", rowsperstrip=50),
        "a.npy": lambda p, n: np.save(p, image(n)),
        "a.npz": lambda p, n: np.savez(p, mosaic=image(n)),
        "a.mat": lambda p, n: scipy.io.savemat(p, {"mosaic": image(n)}),
        "pages.tif": pages,
        "pages.npz": lambda p, n: np.savez_compressed(p, mosaic=np.stack([TINY] * 20 * n)),
        "a.json": lambda p, n: p.write_text(json.dumps({"A": states * 500 * n, "W": [[1]] * 4})),
        "keys.yaml": lambda p, n: p.write_text("".join(f"k{i}: v\n" for i in range(40 * n))),
        "aliases.yaml": lambda p, n: p.write_text(f"a: [&a [x, y]{', *a' * 50 * n}]"),
        "a.cbor": lambda p, n: message(p, arrays=[plane(str(i), 9) for i in range(600 * n)]),
    }
    files = {
        f"{size}-{name}": lambda path, write=write, n=n: write(path, n)
        for name, write in writers.items()
        for size, n in (("small", 1), ("large", 4))
    }
    edge = {
        "deep.yaml": text(f"a: {'[' * 15}{']' * 15}"),
        "deep.cbor": lambda p: message(p, deep=nested(15)),
        "frame.cbor": lambda p: message(p, arrays=[plane("a", 2**32)]),
    }
    results = read_all(tmp_path / "within", files | edge)
    assert {name: found["error"] for name, found in results.items() if found["error"]} == {}
    for name in writers:
        for cost in ("bytes", "calls"):
            assert results[f"large-{name}"][cost] < 5 * results[f"small-{name}"][cost], name
