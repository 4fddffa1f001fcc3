"""Switching off whatever a camera does to its pixels, under each maker's name for it."""

from collections.abc import Collection, Iterator

from malus.acquisition.genicam.features import Features, Value
from malus.errors import DeviceError

_NONLINEAR = "pixel values would not be proportional to the light"
_UNREPORTED = "frames would not carry their true settings (for exposure, use `exposure_us: auto`)"
_MIRRORED = "a mirrored frame has other angles (flip the results in Malus instead)"
_MIXED = "it mixes pixels that lie behind different polarizers"

_SWITCHES = {
    _UNREPORTED: "ExposureAuto GainAuto BlackLevelAuto BalanceWhiteAuto SequencerMode",
    _NONLINEAR: """GammaEnable GammaEnabled LUTEnable SharpeningEnable SharpnessEnable
        SharpnessEnabled NoiseReductionEnable DefectCorrectionEnable DefectCorrectStaticEnable
        DefectPixelCorrection DefectPixelCorrectionEnable DefectMaskEnable HotpixelCorrectionMode
        ColorTransformationEnable IspEnable TestPattern TestImageSelector""",
    _MIRRORED: "ReverseX ReverseY",
}
_BINNING = ("BinningHorizontal", "BinningVertical", "DecimationHorizontal", "DecimationVertical")
_SELECTORS = {
    "LUTEnable": "LUTSelector",
    "ColorTransformationEnable": "ColorTransformationSelector",
    "BinningHorizontal": "BinningSelector",
    "BinningVertical": "BinningSelector",
    "DecimationHorizontal": "DecimationSelector",
    "DecimationVertical": "DecimationSelector",
}


def make_linear(features: Features) -> None:
    for name, neutral, why in _offences(features, allowed=()):
        if not features.writable(name):
            continue  # A later feature may release it; `check_linear` has the last word.
        try:
            features.set(name, neutral)
        except DeviceError as error:
            raise DeviceError(f"{error}, so {why}") from error


def check_linear(features: Features, mosaic: bool) -> None:
    for name, neutral, why in _offences(features, allowed=() if mosaic else _BINNING):
        raise DeviceError(f"{name} is {features.get(name)} and must be {neutral}: {why}")


def binning_of(features: Features) -> str | None:
    """The binning and decimation in force, if any. A region is counted in their pixels."""
    others = {name for name, _ in _candidates(features)} - set(_BINNING)
    found = [f"{name} {features.get(name)}" for name, *_ in _offences(features, allowed=others)]
    return ", ".join(found) or None


def _offences(features: Features, allowed: Collection[str]) -> Iterator[tuple[str, Value, str]]:
    """Each feature that is not neutral, while it is selected; its neutral value; and the harm."""
    for name, why in _candidates(features):
        if name in allowed:
            continue
        for _ in features.each(_SELECTORS[name]) if name in _SELECTORS else [None]:
            value = features.get(name)
            if name == "Gamma" or name in _BINNING:
                neutral: Value = 1
                fine = value is None or _is_one(value)
            else:
                neutral = "Off" if isinstance(value, str) else type(value or 0)(0)
                fine = value in (None, neutral)
            if not fine:
                yield name, neutral, why


def _candidates(features: Features) -> Iterator[tuple[str, str]]:
    for why, names in _SWITCHES.items():
        yield from ((name, why) for name in names.split())
    yield from ((name, _MIXED) for name in _BINNING)
    if not features.first("GammaEnable", "GammaEnabled"):  # Else its value has no effect.
        yield "Gamma", _NONLINEAR


def _is_one(value: Value) -> bool:
    return value in ("1", "X1") if isinstance(value, str) else abs(value - 1) < 1e-3
