"""What a panel can show, and which panels make a layout."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from malus.optics.outputs import PICTURE, Output
from malus.viewer.shot import INTENSITIES, OUTPUTS

STRENGTHS = {
    "aop": ("dolp", 0.1),
    "fast_axis": ("linear_retardance", 10.0),
    "slow_axis": ("linear_retardance", 10.0),
    "diattenuation_axis": ("diattenuation", 0.02),
}
"""The map without which an orientation is undefined, and the value below which it fades."""

_CHANNELS = ("i0", "i45", "i90", "i135")
_TITLES = {
    "dolp": "DoLP",
    "aop": "AoP",
    PICTURE: "RGB",
    "mueller": "Mueller matrix",
    "mueller_normalized": "Mueller matrix, normalized",
    "mueller_filtered": "Mueller matrix, filtered",
}
_USUAL = (
    *("intensity", "depolarization", "linear_retardance", "fast_axis"),
    *(PICTURE, "s0", "dolp", "aop", "composite"),
)
_PANELS = 4


@dataclass(frozen=True)
class View:
    key: str
    title: str
    maps: tuple[str, ...]
    """Those that are coloured by the levels: several, or a matrix, make tiles."""
    output: Output
    angle: str | None = None
    """The orientation that gives the hue. With `brightness` it makes a composite."""
    brightness: str | None = None

    @property
    def planes(self) -> tuple[int, ...]:
        """Those that get a tile each."""
        return () if self.key == PICTURE else self.output.planes

    @property
    def needs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(n for n in (*self.maps, self.angle, self.brightness) if n))


def title_of(name: str) -> str:
    return _TITLES.get(name, name.replace("_", " ").capitalize()) if name in OUTPUTS else name


def orientation_among(names: Collection[str]) -> str | None:
    """The angle for ticks and the composite."""
    return next((a for a, (size, _) in STRENGTHS.items() if a in names and size in names), None)


def views_of(present: Mapping[str, Output], computable: Collection[str]) -> dict[str, View]:
    """A view is the same for a mono sensor as for any one colour."""
    outputs = {name: OUTPUTS[name] for name in computable}
    outputs |= {name: OUTPUTS[name] if o.coloured else o for name, o in present.items()}
    views = {
        name: View(name, title_of(name), (name,), output, name if name in STRENGTHS else None)
        for name, output in outputs.items()
    }
    angle = orientation_among(present) or orientation_among(outputs)
    brightness = next((name for name in INTENSITIES if name in outputs), None)
    if angle and brightness:
        size = STRENGTHS[angle][0]
        views["composite"] = View(
            "composite", "Composite", (size,), outputs[size], angle, brightness
        )
    if all(name in outputs for name in _CHANNELS):
        views["channels"] = View("channels", "Analyser channels", _CHANNELS, outputs["i0"])
    return views


def layouts_of(views: Mapping[str, View], present: Collection[str]) -> dict[str, list[str]]:
    """The overview takes only maps that are there, so that opening a viewer changes nothing."""
    ready = [key for key, view in views.items() if all(name in present for name in view.needs)]
    usual = [key for key in _USUAL if key in ready]
    others = [key for key in ready if key not in usual and views[key].output.dtype != "bool"]
    matrices = [key for key in ("mueller_normalized", "mueller") if key in views]
    return {
        "Overview": (usual + others or ready)[:_PANELS],
        "Composite": ["composite"] * ("composite" in views),
        "Channels": ["channels"] * ("channels" in views),
        "Matrix": matrices[:1],
    }
