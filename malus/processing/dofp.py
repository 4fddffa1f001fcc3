"""`demosaic`: from a DoFP camera's mosaic to Stokes, DoLP and AoP maps."""

from collections.abc import Iterable
from os import PathLike
from typing import Any

from malus.errors import InputError, unknown
from malus.kernels.launch import launch
from malus.optics import colour as bayer
from malus.optics.mosaic import (
    DEFAULT_METHOD,
    METHODS,
    SONY,
    Layout,
    check_layout,
)
from malus.optics.pixels import Packing
from malus.processing.arrays import Array, Place, number
from malus.processing.averaging import blocks
from malus.processing.colour import full_scale, white_levels
from malus.processing.colour_detection import refuse_colour_mosaic
from malus.processing.levels import find_packing, raw_inputs, unpacked_shape
from malus.processing.light import colour_input, colour_light, mono_light, network_light
from malus.processing.maps import Maps, compute, dofp_outputs
from malus.processing.models import SHIPPED, Model, find_model, is_network
from malus.processing.network import run_network
from malus.processing.sensor import SensorCalibration

METHOD_NAMES = (*METHODS, "superpixel", *SHIPPED)


def demosaic(
    mosaic: Array,
    outputs: str | Iterable[str] | None = None,
    method: str | PathLike[str] | Model = DEFAULT_METHOD,
    out: Maps | None = None,
    *,
    layout: Any = None,
    colour: str | None = None,
    white: float | Iterable[float] | None = None,
    sensor: SensorCalibration | None = None,
    dark: Array | float | None = None,
    saturation: float | None = None,
    min_signal: float = 0.0,
    fill: float | None = None,
    packing: str | None = None,
    clipped: Array | None = None,
    count: Array | None = None,
) -> Maps:
    """Compute float32 maps from a DoFP frame. What wasn't measured is NaN.

    Args:
        mosaic: The raw (H, W) frame: a NumPy array, a CuPy array or a torch tensor.
        outputs: Of i0, i45, i90, i135, s0, s1, s2, dolp, aop and saturated. By default those
            in `out`, else s0, dolp and aop. Colour adds rgb, a picture from 0 to 1.
        method: ratio; one of the linear filters difference, bilinear and bicubic; or superpixel,
            which halves the size, or for colour quarters it. For mono also a network: learned,
            forknet or an .onnx file.
        out: An earlier result, whose arrays are reused.
        layout: The analysers' angles in the top left 2x2 cell. By default the sensor
            calibration's, else Sony's.
        colour: A colour sensor's top left four cells: RGGB, GRBG, GBRG or BGGR. Each map is then
            (3, H, W): red, green and blue. Without it or `out`, a mosaic that is evidently colour
            is refused; "mono" skips that check. On a GPU that has just had a mono mosaic of the
            same shape and type, its maps are NaN instead, since the call does not wait.
        white: The intensity that is white in rgb: one, or three that set the white balance. By
            default the saturation level, else 1.
        sensor: The sensor's calibration. Its offsets are subtracted unless `dark` is given.
        dark: A level or a frame to subtract.
        saturation: The raw value from which a pixel is clipped. By default the largest value of
            an integer type, and none for floats; `math.inf` means none.
        min_signal: DoLP and AoP are NaN unless s0 exceeds this.
        fill: A number to use in place of NaN.
        packing: 10p, 12p, 14p, 10packed or 12packed, if `mosaic` holds rows of packed bytes.
        clipped: True at pixels known to be clipped, as in a mean of frames.
        count: An int32 array of one element, to which the number of saturated pixels is added.
    """
    unstated = colour is None
    order = (
        None
        if unstated or (isinstance(colour, str) and colour == "mono")
        else bayer.check_order(colour)
    )
    wanted, side = dofp_outputs(outputs, out, bool(order)), 4 if order else 2
    if white is not None and not order:
        raise InputError("white needs a colour sensor, and its Bayer order as `colour`")
    place, packed = Place(mosaic, "mosaic"), find_packing(packing)
    shape = place.array.shape
    if len(shape) != 2 or min(shape) < 2:
        picture = len(shape) == 3 and shape[2] in (1, 3, 4)
        hint = " If it is grey stored as colour, pass mosaic[..., 0]" if picture else ""
        raise InputError(f"a mosaic has shape (H, W), at least 2x2, not {shape}.{hint}")
    height, width = unpacked_shape(shape, place.array.dtype, packed)
    if min(height, width) < side:
        raise InputError(f"a colour mosaic is at least 4x4, not {height}x{width}")
    layout = getattr(sensor, "layout", SONY) if layout is None else check_layout(layout)
    model = check_method(method, layout, colour=bool(order))
    with place.active():
        inputs = raw_inputs(place, packed, dark, saturation, clipped)
        is_checked = unstated and out is None
        refusal = refuse_colour_mosaic(place, inputs["raw"], packing) if is_checked else None
        if order:
            white = full_scale(inputs["saturation"], inputs["dark"]) if white is None else white
            whites = dict(zip(("red", "green", "blue"), white_levels(white), strict=True))
        if sensor is not None:
            _check_sensor(sensor, layout, (height, width))
            if order and method != "superpixel" and (height % 2 or width % 2):
                raise InputError(
                    "a colour sensor's calibration needs whole cells, so an even height and "
                    f"width, not {height}x{width}"
                )
            planes = sensor.planes(place, by_cell=method == "superpixel" or bool(order))
            inputs |= planes if dark is None else {"correction": planes["correction"]}
            if order and method != "superpixel":
                # A pass of its own: inside so wide a filter, a GPU would run out of registers.
                size = height, width
                ideal = {"raw": place.empty(size), "clipped": place.empty(size, bool)}
                launch(colour_input, (layout, packed), inputs, ideal)
                inputs, packed = ideal, None
        if method == "superpixel":
            height, width = height // side, width // side
            packed = packed and packed.in_groups_of(side)
            for name, value in inputs.items():
                if getattr(value, "ndim", 0):
                    inputs[name] = _superpixels(value, side, packed if name == "raw" else None)
        min_signal = number(min_signal, "min_signal", at_least=0)
        physics: Any = mono_light
        options: Any = (method, layout, packed)
        if order:
            physics, options, inputs = colour_light, (*options, order), inputs | whites
        if model:
            places, found = run_network(place, model, layout, packed, inputs, (height, width))
            physics, options, inputs = network_light, (places, layout, packed), inputs | found
        inputs |= {"min_signal": min_signal, "refusal": refusal}
        return compute(place, physics, options, inputs, wanted, (height, width), out, fill, count)


def check_method(method: Any, layout: Layout, *, colour: bool) -> Model | None:
    """Its network, if it is one."""
    if not is_network(method):
        if not isinstance(method, str) or method not in METHOD_NAMES:
            raise InputError(f"{unknown('method', method, METHOD_NAMES)}, or an .onnx file")
        return None
    if colour:
        raise InputError(
            f"networks are for mono sensors. For colour, choose the method {DEFAULT_METHOD}"
        )
    return find_model(method, layout)


def _check_sensor(sensor: SensorCalibration, layout: Layout, shape: tuple[int, int]) -> None:
    if not isinstance(sensor, SensorCalibration):
        raise InputError("sensor must be a SensorCalibration, such as SensorCalibration.load gives")
    if sensor.shape != shape:
        raise InputError(
            f"the mosaic is {shape}, but the sensor calibration is {sensor.shape}. "
            "For a region, pass sensor.cropped(top, left, height, width)"
        )
    if sensor.layout != layout:
        raise InputError(f"the sensor was calibrated with the layout {sensor.layout}, not {layout}")


def _superpixels(frame: Any, n: int, packing: Packing | None) -> Any:
    """A view with the place first: (n, n, H / n, W / n), or (n, H / n, bytes) if packed."""
    if not packing:
        return blocks(frame, n)
    height, nbytes = frame.shape[0] // n, frame.shape[1] // packing.nbytes * packing.nbytes
    return frame[: n * height].reshape(height, n, -1).transpose(1, 0, 2)[..., :nbytes]
