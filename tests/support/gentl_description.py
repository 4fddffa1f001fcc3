"""The GenICam description of the rig's camera, whose features each test can choose."""

from dataclasses import dataclass

FIRST_REGISTER = 0x10000
REGISTER_BLOCK = 0x100
CHUNK_ID = 0xC0FFEE
CHUNKS = ("ChunkCounterValue", "ChunkLineStatusAll")


@dataclass
class Feature:
    """Its type is that of `value`, which it has at power-up. Text makes it an enumeration."""

    value: bool | int | float | str
    choices: tuple[str, ...] | dict[str, int] = ()
    limits: tuple[float, float] = (0, 10**7)
    step: int = 1
    unit: str = ""
    writable: bool = True
    selector: str | None = None
    """The enumeration that picks one of its values. The rig then holds a list of them."""
    takes: object = None
    """A function from the value that is written to the one that the camera keeps."""

    @property
    def codes(self):
        if isinstance(self.choices, dict):
            return self.choices
        return {choice: code for code, choice in enumerate(self.choices)}


def _register(name, address, length=8, kind="IntReg", access="RW", index="", port="Device"):
    sign = "<Sign>Signed</Sign>" if kind == "IntReg" else ""
    return (
        f'<{kind} Name="{name}"><Address>{address}</Address>{index}<Length>{length}</Length>'
        f"<AccessMode>{access}</AccessMode><pPort>{port}</pPort><Cachable>NoCache</Cachable>"
        f"{sign}<Endianess>LittleEndian</Endianess></{kind}>"
    )


def _node(name, feature, lock=""):
    value = f"<pValue>{name}Reg</pValue>"
    limits = "<Min>{}</Min><Max>{}</Max>".format(*feature.limits)
    unit = f"<Unit>{feature.unit}</Unit>" if feature.unit else ""
    entries = "".join(
        f'<EnumEntry Name="{choice}"><Value>{code}</Value></EnumEntry>'
        for choice, code in feature.codes.items()
    )
    kind, body = {
        bool: ("Boolean", value),
        int: ("Integer", f"{value}{limits}<Inc>{feature.step}</Inc>{unit}"),
        float: ("Float", f"{value}{limits}{unit}"),
        str: ("Enumeration", f"{entries}{value}"),
    }[type(feature.value)]
    return f'<{kind} Name="{name}">{lock}{body}</{kind}>'


def describe(features):
    """The XML. Size, acquisition and triggering are TLSimu's own registers; the rest the rig's."""
    locked = "<pIsLocked>TLParamsLocked</pIsLocked>"
    size = Feature(8, limits=(8, 4096), step=4)
    nodes = ['<Integer Name="TLParamsLocked"><Value>0</Value></Integer>']
    for name, address, feature in [
        ("Width", 0x104, size),
        ("Height", 0x108, size),
        ("TriggerMode", 0x120, Feature("Off", ("Off", "On"))),
    ]:
        nodes += [_node(name, feature, locked), _register(f"{name}Reg", address, 4)]
    for name, address, value in [
        ("AcquisitionStart", 0x100, 1),
        ("AcquisitionStop", 0x100, 2),
        ("TriggerSoftware", 0x124, 1),
    ]:
        body = f"<pValue>{name}Reg</pValue><CommandValue>{value}</CommandValue>"
        nodes += [f'<Command Name="{name}">{body}</Command>', _register(f"{name}Reg", address, 4)]
    for number, (name, feature) in enumerate(features.items()):
        register = _register(
            f"{name}Reg",
            FIRST_REGISTER + number * REGISTER_BLOCK,
            kind="FloatReg" if isinstance(feature.value, float) else "IntReg",
            access="RW" if feature.writable else "RO",
            index=f'<pIndex Offset="8">{feature.selector}Reg</pIndex>' if feature.selector else "",
        )
        nodes += [_node(name, feature), register]
    for number, name in enumerate(CHUNKS):
        nodes.append(_register(name, 8 * number, access="RO", port="Chunks"))
    listed = "".join(f"<pFeature>{name}</pFeature>" for name in ["Width", "Height", *features])
    guid = "00000000-0000-0000-0000-000000000000"
    return f"""<?xml version="1.0" encoding="utf-8"?>
<RegisterDescription xmlns="http://www.genicam.org/GenApi/Version_1_1" ModelName="Rig"
  VendorName="Malus" StandardNameSpace="None" ProductGuid="{guid}" VersionGuid="{guid}"
  SchemaMajorVersion="1" SchemaMinorVersion="1" SchemaSubMinorVersion="0"
  MajorVersion="1" MinorVersion="0" SubMinorVersion="0">
<Category Name="Root">{listed}</Category>
{"".join(nodes)}
<Port Name="Device"/>
<Port Name="Chunks"><ChunkID>{CHUNK_ID:X}</ChunkID></Port>
</RegisterDescription>"""
