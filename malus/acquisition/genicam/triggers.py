"""Setting up a trigger, and the chunks that tell which trigger a frame belongs to."""

from malus.acquisition.genicam.features import Features
from malus.errors import DeviceError, unknown


def set_trigger(features: Features, trigger: str) -> None:
    for _ in features.each("TriggerSelector"):  # Any one left on would hold up the frames.
        features.prefer("TriggerMode", "Off")
    features.prefer("TriggerSelector", "FrameStart", "ExposureStart")
    if trigger.lower() == "off":
        return
    sources = {source.lower(): source for source in features.choices("TriggerSource")}
    if not sources:
        raise DeviceError("the camera has no trigger. Remove `trigger`.")
    if trigger.lower() not in sources:
        raise DeviceError(unknown("trigger", trigger, ["off", *sources.values()]))
    features.set("TriggerSource", sources[trigger.lower()])
    # One that another program left would let an exposure run into a polarimeter's next state.
    if (delay := features.first("TriggerDelay", "TriggerDelayAbs")) and features.writable(delay):
        features.set(delay, features.node(delay).min)
    features.set("TriggerMode", "On")


def trigger_source(features: Features) -> str | None:
    """What starts a frame; None if the camera runs freely."""
    return str(features.get("TriggerSource")) if features.get("TriggerMode") == "On" else None


def enable_chunks(features: Features, source: str) -> dict[str, str]:
    """Ask for what the camera can add to a frame. Returns the feature for each field of Capture."""
    if not features.writable("ChunkModeActive"):
        return {}
    was_active = features.get("ChunkModeActive")
    features.set("ChunkModeActive", True)  # Some cameras hide the choices until then.
    offered = features.choices("ChunkSelector")
    wanted = {}
    if "Triggerinputcounter" in offered:
        wanted["trigger_count"] = "Triggerinputcounter"
    elif "CounterValue" in offered and _count_triggers(features, source):
        wanted["trigger_count"] = "CounterValue"
    for chunk in ("ExposureEndLineStatusAll", "LineStatusAll"):
        if chunk in offered:
            wanted["line_status"] = chunk
    for chunk in wanted.values():
        features.set("ChunkSelector", chunk)
        features.set("ChunkEnable", True)
    features.set("ChunkModeActive", bool(wanted) or was_active)
    return {field: f"Chunk{chunk}" for field, chunk in wanted.items()}


def _count_triggers(features: Features, source: str) -> bool:
    """Have a counter count the triggers. One that counts frames would miss the ignored ones."""
    for counter in features.choices("CounterSelector"):
        features.set("CounterSelector", counter)
        if features.writable("CounterEventSource") and features.prefer(
            "CounterEventSource", source, "FrameTrigger"
        ):
            features.prefer(
                "CounterEventActivation", features.get("TriggerActivation"), "RisingEdge"
            )
            features.prefer("ChunkCounterSelector", counter)
            return True
    return False
