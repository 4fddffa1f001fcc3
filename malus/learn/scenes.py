"""Four-angle scenes: the full-resolution truth that a DoFP sensor only samples."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from malus.errors import FileError
from malus.optics.mosaic import ANGLES, SONY, Layout
from malus.storage.containers import open_arrays
from malus.storage.images import open_image
from malus.storage.listing import visible
from malus.storage.stored import reading

CHANNELS = tuple(f"i{angle}" for angle in ANGLES)
SMALLEST = 80
_ENDINGS = (".png", ".tif", ".tiff", ".bmp", ".npy")
_FULL_SCALES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
_FORM = (
    "A scene is a folder with 0.png, 45.png, 90.png and 135.png (or TIFF, BMP or NPY), "
    "or an NPZ file with i0, i45, i90 and i135."
)

Scene = NDArray[np.float32]
"""(4, H, W): the images through a polarizer at 0, 45, 90 and 135 degrees, with full scale at 1."""


def sampled(images: Any, layout: Layout = SONY) -> Any:
    """The mosaic of a scene or a batch of them, as arrays or tensors."""
    mosaic = images[..., 0, :, :] * 1
    for row, column in np.ndindex(2, 2):
        channel = ANGLES.index(layout[row][column])
        mosaic[..., row::2, column::2] = images[..., channel, row::2, column::2]
    return mosaic


def find_scenes(folder: Path) -> list[Path]:
    """Its subfolders and NPZ files, or just itself if it is one scene."""
    if folder.suffix.lower() == ".npz":
        return [folder]
    with reading(folder):
        entries = visible(folder.iterdir())
    if any(entry.stem == "45" and entry.is_file() for entry in entries):
        return [folder]
    if scenes := [e for e in entries if e.is_dir() or e.suffix.lower() == ".npz"]:
        return scenes
    raise FileError(f"{folder}: has no scenes. {_FORM}")


def read_scene(path: Path) -> Scene:
    """Of colour images, the green channel."""
    images = _images(path) if path.is_dir() else _arrays(path)
    if len({(image.shape, image.dtype) for image in images}) > 1:
        kinds = ", ".join(f"{image.dtype} {image.shape}" for image in images)
        raise FileError(f"{path}: its four images differ in size or type: {kinds}.")
    if images[0].ndim != 2 or min(images[0].shape) < SMALLEST:
        raise FileError(
            f"{path}: its images have the shape {images[0].shape}, "
            f"but must be single ones of at least {SMALLEST}x{SMALLEST}."
        )
    with np.errstate(over="ignore"):
        scene = np.array(images, np.float32)
    if not (np.isfinite(scene).all() and scene.max() > 0):
        raise FileError(f"{path}: is black or has values that are not finite, so it is no truth.")
    # Not the type's own: 12 bits in 16 would gain 24 dB on S0.
    scales, brightest = (1,) if images[0].dtype.kind == "f" else _FULL_SCALES, scene.max()
    scene /= next((scale for scale in scales if scale >= brightest), brightest)
    return scene


def _images(folder: Path) -> list[NDArray[Any]]:
    with reading(folder):
        files = [file for file in visible(folder.iterdir()) if file.suffix.lower() in _ENDINGS]
    images = []
    for angle in ANGLES:
        found = [file for file in files if file.stem == str(angle)]
        if len(found) != 1:
            raise FileError(f"{folder}: has {len(found) or 'no'} images named {angle}. {_FORM}")
        images.append(_grey_or_green(found[0]))
    return images


def _grey_or_green(path: Path) -> NDArray[Any]:
    from imagecodecs import imread

    stored = open_image(path)[0]  # It refuses oversized images and JPEGs by their headers.
    with reading(path):
        image = np.asarray(imread(path.read_bytes()))
    if image.ndim == 3 and image.shape[2] in (3, 4) and image.shape[:2] == stored.shape[:2]:
        return image[..., 1]
    return stored.read()  # It knows palettes and stacks, but refuses colour.


def _arrays(path: Path) -> list[NDArray[Any]]:
    stored = {array.variable: array for array in open_arrays(path)}
    if missing := [name for name in CHANNELS if name not in stored]:
        raise FileError(f"{path}: lacks {', '.join(missing)}. {_FORM}")
    return [stored[name].read() for name in CHANNELS]
