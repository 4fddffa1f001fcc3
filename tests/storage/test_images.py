import os
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from malus.errors import FileError
from malus.storage.images import list_files, open_image, read_image

RNG = np.random.default_rng(0)
GREY8 = RNG.integers(0, 250, (20, 30), np.uint8)
GREY16 = RNG.integers(0, 60000, (20, 30), np.uint16)
COLOUR = RNG.integers(0, 255, (20, 30, 3), np.uint8)


def opencv(pixels, ending):
    return lambda path: path.write_bytes(cv2.imencode(ending, pixels)[1].tobytes())


def pillow(pixels, mode, form, **options):
    return lambda path: Image.fromarray(pixels).convert(mode).save(path, form, **options)


def tiff(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **options)


def npy(pixels):
    def save(path):
        with path.open("wb") as file:
            np.save(file, pixels)

    return save


def reversed_palette(form):
    image = Image.fromarray(255 - GREY8)
    image.putpalette(np.repeat(np.arange(256)[::-1], 3).tolist())
    return lambda path: image.save(path, form)


def with_thumbnail(path):
    with tifffile.TiffWriter(path) as file:
        file.write(GREY16, metadata=None)
        file.write(GREY8[::4, ::4], subfiletype=1, metadata=None)


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def with_bad_profile(path):
    png = cv2.imencode(".png", GREY8)[1].tobytes()
    path.write_bytes(png[:33] + chunk(b"iCCP", b"x\0\0" + zlib.compress(b"junk")) + png[33:])


def with_gamma(path):
    png = cv2.imencode(".png", GREY8)[1].tobytes()
    path.write_bytes(png[:33] + chunk(b"gAMA", struct.pack(">I", 100000)) + png[33:])


def with_significant_bits(path):
    png = cv2.imencode(".png", GREY16 & 0xFFF0)[1].tobytes()
    path.write_bytes(png[:33] + chunk(b"sBIT", b"\x0c") + png[33:])


def packed_tiff(byteorder):
    """12 bits a pixel, the highest first in either byte order."""

    def save(path):
        bits = np.unpackbits(GREY16.astype(">u2").view(np.uint8)).reshape(-1, 16)[:, :12]
        packed = np.packbits(bits).reshape(20, 45)
        tifffile.imwrite(path, packed, byteorder=byteorder, metadata=None)
        with tifffile.TiffFile(path, mode="r+") as file:
            file.pages[0].tags["ImageWidth"].overwrite(30)
            file.pages[0].tags["BitsPerSample"].overwrite(12)

    return save


SAVED = {
    "png 12 bits left-aligned": (with_significant_bits, GREY16 & 0xFFF0),
    "png with a clear colour": (pillow(GREY8, "P", "PNG", transparency=3), GREY8),
    "tiff 12 bits packed": (packed_tiff("<"), GREY16 >> 4),
    "tiff 12 bits packed, big-endian": (packed_tiff(">"), GREY16 >> 4),
    "png8": (opencv(GREY8, ".png"), GREY8),
    "png16": (opencv(GREY16, ".png"), GREY16),
    "png16 as RGB": (opencv(np.dstack([GREY16] * 3), ".png"), GREY16),
    "png RGBA": (pillow(GREY8, "RGBA", "PNG"), GREY8),
    "png with alpha": (pillow(GREY8, "LA", "PNG"), GREY8),
    "png palette": (reversed_palette("PNG"), GREY8),
    "png with a bad profile": (with_bad_profile, GREY8),
    "png with gamma": (with_gamma, GREY8),
    "bmp": (opencv(GREY8, ".bmp"), GREY8),
    "bmp RGB": (pillow(GREY8, "RGB", "BMP"), GREY8),
    "bmp palette": (reversed_palette("BMP"), GREY8),
    "tiff LZW": (opencv(GREY16, ".tif"), GREY16),
    "tiff big-endian": (tiff(GREY16, byteorder=">"), GREY16),
    "tiff tiled": (tiff(GREY16, tile=(16, 16), compression="zlib", bigtiff=True), GREY16),
    "tiff RGB": (tiff(np.dstack([GREY16] * 3), photometric="rgb"), GREY16),
    "tiff planar RGB": (tiff(np.stack([GREY8] * 3), photometric="rgb", planarconfig=2), GREY8),
    "tiff palette": (reversed_palette("TIFF"), GREY8),
    "tiff float": (tiff(GREY16.astype(">f4")), GREY16.astype("f4")),
    "tiff OME": (tiff(GREY16, ome=True), GREY16),
    "tiff with a thumbnail": (with_thumbnail, GREY16),
    "npy big-endian": (npy(GREY16.astype(">u2")), GREY16),
    "npy Fortran": (npy(np.asfortranarray(GREY16)), GREY16),
    "npy RGB": (npy(np.dstack([GREY8] * 3)), GREY8),
}


@pytest.fixture
def path(tmp_path, capfd):
    yield tmp_path / "échantillon 偏光.PNG"
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("form", SAVED)
def test_images_as_programs_save_them(path, form):
    save, expected = SAVED[form]
    save(path)
    pixels = read_image(path).pixels
    np.testing.assert_array_equal(pixels, expected, strict=True)
    assert pixels.flags.c_contiguous
    assert pixels.flags.writeable


@pytest.mark.parametrize("form", SAVED)
def test_a_cut_file_is_refused_by_name_or_has_lost_no_pixel(path, form):
    save, expected = SAVED[form]
    save(path)
    whole = path.read_bytes()
    for length in np.linspace(0, len(whole) - 1, 25, dtype=int):
        path.write_bytes(whole[:length])
        try:
            np.testing.assert_array_equal(read_image(path).pixels, expected)
        except FileError as error:
            assert str(error).startswith(str(path))


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"ome": True}, {"compression": "lzw"}])
def test_a_cut_stack_does_not_pass_as_a_shorter_one(path, options):
    stack = np.stack([GREY16] * 6)
    tifffile.imwrite(path, stack, **options)
    whole = path.read_bytes()
    for length in range(8, len(whole), 61):
        path.write_bytes(whole[:length])
        try:
            np.testing.assert_array_equal(open_image(path)[0].read(), stack, strict=True)
        except FileError as error:
            assert str(error).startswith(str(path))


def high_colour_bmp(path):
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 1254, 54, 40, 30, 20, 1, 16)
    path.write_bytes(header + ((GREY8 >> 3).astype("<u2") * 0x421).tobytes())


def huge_png(path):
    header = struct.pack(">IIBBBBB", 60000, 60000, 8, 0, 0, 0, 0)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header))


def huge_bmp(path):
    bmp = cv2.imencode(".bmp", GREY8)[1].tobytes()
    path.write_bytes(bmp[:18] + struct.pack("<ii", 60000, 60000) + bmp[26:])


def huge_tiff(path):
    tifffile.imwrite(path, GREY8, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages[0].tags[tag].overwrite(60000)


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (opencv(COLOUR, ".png"), "colour picture"),
        (opencv(COLOUR, ".bmp"), "colour picture"),
        (opencv(COLOUR, ".tif"), "colour picture"),
        (pillow(COLOUR, "P", "PNG"), "colour picture"),
        (opencv(GREY8, ".jpg"), "JPEG"),
        (pillow(GREY8, "L", "TIFF", compression="jpeg"), "JPEG"),
        (
            pillow(GREY8, "L", "PNG", save_all=True, append_images=[Image.new("L", (30, 20))]),
            "anim",
        ),
        (high_colour_bmp, "5 bits"),
        (opencv(GREY8, ".webp"), "not a PNG"),
        (tiff(GREY8, photometric="miniswhite"), "black as zero"),
        (tiff(np.stack([GREY8] * 5)), "one image is needed"),
        (npy(np.array([[{}, {}]])), "object"),
        (npy(GREY8.astype(complex)), "complex"),
        (npy(GREY8[:0]), "empty"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("hello"), "not a PNG"),
        (lambda path: path.mkdir(), "folder"),
        (lambda path: None, "can't be read"),
        (huge_png, "100 megapixels"),
        (huge_bmp, "100 megapixels"),
        (huge_tiff, "100 megapixels"),
    ],
)
def test_refusals_name_the_file_and_the_cause(path, save, cause):
    save(path)
    with pytest.raises(FileError, match=cause) as caught:
        read_image(path)
    assert str(caught.value).startswith(str(path))


@pytest.mark.parametrize(
    ("dtype", "brightest", "level"),
    [("u1", 100, 255), ("u2", 4094, 65535), ("u2", 255, 65535), ("f4", 4095, None)]
    + [("u2", n, n) for n in (1023, 4095, 16383, 65472, 65520, 65532, 65535)]
    + [("i4", 4095, 4095), ("i4", 65535, 65535), ("i2", 7, 32767)],
)
def test_saturation(path, dtype, brightest, level):
    npy(np.array([[0, brightest]], dtype))(path)
    assert read_image(path).saturation == level


def lamp(noise):
    """A polarized spot of light in a mosaic, from 10 to 1,000."""
    y, x = np.indices((200, 300))
    light = 10 + 990 * np.exp(-((x - 150) ** 2 + (y - 100) ** 2) / 80**2)
    light *= np.array([[0.4, 0.7], [0.7, 1]])[y % 2, x % 2]
    return np.random.default_rng(0).normal(light, noise)


@pytest.mark.parametrize(
    ("dtype", "scale", "level"),
    [
        ("u1", 0.3, 254),
        ("u2", 0.3, 255),
        ("i8", 0.3, 255),
        ("u2", 5, 4094),
        ("u2", 80, 65280),
    ],
)
def test_clipping_is_found_just_short_of_full_scale(path, dtype, scale, level):
    npy((lamp(noise=12) * scale).clip(0, level).astype(dtype))(path)
    assert read_image(path).saturation == level


def test_the_brightest_pixels_of_other_frames_are_not_clipped(path):
    random = np.random.default_rng(0)
    frames = [lamp(noise) for noise in (0, 0.3, 12)]
    frames += [lamp(0).clip(0, 800), np.tile([[0, 50], [50, 100]], (50, 50))]  # drawn, and flat
    frames += [random.integers(1, 4, (20, 20)).repeat(16, 0).repeat(16, 1) * 30]
    frames += [lamp(0).clip(0, 255), (5 * lamp(0)).clip(0, 4090), lamp(12).clip(0, 800)]
    frames += [np.where(lamp(0) > 600, 4090, np.arange(300) * 3.37)]  # a disc on a ramp
    frames += [random.normal(9.7, noise, (200, 200)) for noise in (0.1, 0.2, 0.5, 2)]
    frames += [random.integers(0, top, (1000, 1000)) for top in (5, 256, 4095, 30_000)]
    for index, frame in enumerate(frames):
        for pixels, level in ((frame.clip(0).round().astype("u2"), 65535), (frame * 1.0, None)):
            npy(pixels)(path)
            assert read_image(path).saturation == level, index


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "run [1]"
    folder.mkdir()
    for name in [
        "img10.png",
        "IMG2.TIF",
        "img1.png",
        "._img1.png",
        "notes.txt",
        "Thumbs.db",
        "out.npz",
        "view.jpg",
    ]:
        (folder / name).touch()
    return folder


@pytest.mark.parametrize(
    ("inputs", "names"),
    [
        ([""], ["img1.png", "IMG2.TIF", "img10.png"]),
        (["*.png"], ["img1.png", "img10.png"]),
        (["Thumbs.db", "img1.png"], ["img1.png"]),
        (["../run*"], ["img1.png", "IMG2.TIF", "img10.png"]),
        (["img10.png", "img1.png"], ["img10.png", "img1.png"]),
    ],
)
def test_listing(folder, inputs, names):
    assert [file.name for file in list_files(folder / name for name in inputs)] == names


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_a_frame_whose_link_is_broken_is_not_passed_over(tmp_path):
    (tmp_path / "a.png").symlink_to("gone.png")
    with pytest.raises(FileError, match=r"a\.png: can't be read"):
        read_image(*list_files([tmp_path]))


def test_a_pattern_that_the_shell_expanded_is_counted_naturally_too(tmp_path):
    natural = [tmp_path / f"{g}_{a}.png" for g in (0, 23, 113) for a in (0, 23, 113)]
    for path in natural:
        path.touch()
    assert list_files(sorted(natural, key=os.fspath)) == natural
    assert list_files(sorted(natural, key=lambda path: path.name.replace("_", ""))) == natural
    assert list_files(natural[::-1]) == natural[::-1]


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("{}_{}.png", (-51.7, -15.1, 15.1, 51.7)),
        ("g{}a{}.png", (-45, -5, 0, 30)),
        ("img-{}-{}.png", (1, 2, 10)),
    ],
)
def test_a_minus_sign_counts_and_a_hyphen_does_not(tmp_path, name, numbers):
    rising = [tmp_path / name.format(g, a) for g in numbers for a in numbers]
    for path in rising:
        path.touch()
    assert list_files([tmp_path]) == list_files(sorted(rising, key=os.fspath)) == rising


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.png", "no such file"), ("*.db", "no file matches"), ("..", "has no PNG")],
)
def test_listing_nothing_is_an_error(folder, name, cause):
    with pytest.raises(FileError, match=cause):
        list_files([folder / name])
