"""What `malus info` says about a file, a stream or the installation."""

import platform
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from malus import __version__
from malus.errors import DeviceError


def of_installation() -> dict[str, Any]:
    from malus.kernels.cpu import host, thread_count
    from malus.kernels.cuda import gpu_name

    try:
        gpu = gpu_name()
    except DeviceError as error:
        gpu = str(error)
    return {
        "malus": __version__,
        "python": f"{platform.python_version()} on {platform.platform()}",
        "cpu": f"{host().name}, {thread_count()} threads of {host().lanes} lanes",
        "gpu": gpu,
    }


def of_stream(endpoint: str) -> dict[str, Any]:
    from malus.stream.subscriber import describe

    stream = describe(endpoint)
    planes = {
        f"output {name}": f"{plane.shape} {plane.dtype} {plane.unit}".strip()
        for name, plane in stream["planes"].items()
    }
    addresses = {"run": stream["run"], "pub endpoint": stream["pub_endpoint"]}
    return {**stream["description"], **planes, **addresses, **stream["statistics"]}


def of_file(path: Path) -> dict[str, Any]:
    from malus.calibration import steps
    from malus.processing.sensor import SensorCalibration
    from malus.storage import calibration, dark, hdf5, recording, sensor
    from malus.storage.inputs import describe_file

    if path.suffix.lower() not in hdf5.ENDINGS:
        return describe_file(path)
    if hdf5.format_of(path) == recording.FORMAT:
        return _of_recording(path)
    if hdf5.format_of(path) == dark.FORMAT:
        mean, noise, frames, conditions = dark.read_dark_file(path)
        facts = {"shape": mean.shape, "level": f"{mean.mean():.2f}", "noise": f"{noise:.2f}"}
        return {"kind": "dark", **facts, "frames": frames, **conditions}
    if hdf5.format_of(path) == sensor.FORMAT:
        pixels = SensorCalibration.load(path)
        facts = {"shape": pixels.shape, "layout": pixels.layout, "hash": pixels.hash}
        return {"kind": "sensor calibration", **facts, **pixels.metadata}
    if hdf5.format_of(path) == steps.FORMAT:
        step = steps.Step.load(path)
        taken = {"shape": step.mean.shape, "frames": step.frames}
        return {"kind": "calibration step", **taken, **step.facts}
    A, W, paired, noise_of_m, metadata = calibration.read_calibration(path)
    shapes = {"A": A.shape, "W": W.shape, "states": "pairs" if paired else "grid"}
    return {"kind": "calibration", **shapes, "noise": noise_of_m or "unknown", **metadata}


def _of_recording(path: Path) -> dict[str, Any]:
    from malus.pipeline.config import Config
    from malus.pipeline.replay import Replay
    from malus.storage.recording import losses

    replay = Replay(path, Config())
    stored, setup = replay.stored, replay.setup
    facts = {
        "kind": "recording",
        "status": stored.status,
        "frames": len(stored),
        "lost": losses(stored.lost).replace(" lost", "", 1),
        "name": stored.attributes.get("name"),
        **{f"meta {key}": value for key, value in stored.meta.items()},
        "source": setup.info.name,
        "frame": f"{setup.info.kind} {stored.raw.shape} {setup.info.packing or stored.raw.dtype}",
        "colour": setup.info.colour,
    }
    if len(stored):
        first, last = stored.frames["arrival_ns"][[0, -1]].tolist()
        started = datetime.fromtimestamp(first // 10**9, UTC).astimezone()
        facts["started"], facts["duration"] = (
            started.isoformat(" "),
            f"{(last - first) / 1e9:.2f} s",
        )
        facts["fps"] = stored.fps and f"{stored.fps:.4g}"
    for key in ("exposure_us", "gain_db"):
        facts[key] = _extent(stored.frames[key])
    facts["rotate"] = _extent(stored.steps["rotate"]) if stored.steps["rotate"].any() else None
    # Every recording stores a method, and its default has changed between releases.
    facts["processing method"] = setup.processing.method if setup.info.kind == "mosaic" else None
    changed_settings = setup.processing.model_dump(exclude={"method"}, exclude_defaults=True)
    for key, value in changed_settings.items():
        facts[f"processing {key}"] = value
    facts["outputs"] = ", ".join(setup.outputs or ())
    if stored.map_names:
        facts["stored maps"] = f"{len(stored.mapped)} of {', '.join(stored.map_names)}"
    facts["written by"] = stored.attributes.get("software")
    return {key: value for key, value in facts.items() if value is not None}


def _extent(column: Any) -> str | None:
    if not len(known := column[column == column]):
        return None
    low, high = known.min(), known.max()
    return f"{low:g}" if low == high else f"{low:g} to {high:g}"
