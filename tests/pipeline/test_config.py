from pathlib import Path

import pytest

from malus.errors import ConfigError, InputError
from malus.pipeline.config import load_config

CLEAN = """\
source:
  type: camera
  serial: 030
  exposure_us: 1e3
  features:
    ExposureAuto: Off
processing:
  layout: [[0, 45], [135, 90]]
  dark: données/dark.h5
outputs: [s0, aop]
"""


def load(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "lab.yaml").write_bytes(text.encode(encoding))
    return load_config(path)


def test_scalars_mean_what_was_typed(tmp_path):
    config = load(tmp_path, CLEAN)
    assert (config.source.serial, config.source.exposure_us) == ("030", 1000)
    assert config.source.features == {"ExposureAuto": "Off"}
    assert config.processing.layout == ((0, 45), (135, 90))
    assert config.processing.dark == tmp_path / "données" / "dark.h5"
    assert load(tmp_path, "processing:\n  dark: 12.5\n  fill: 0\n").processing.dark == 12.5


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace("\n", "\r\n"), "utf-16"),
        (CLEAN.replace("[s0, aop]", "s0, aop"), "utf-8"),
        (CLEAN.replace("[[0, 45], [135, 90]]", "0 45 135 90"), "utf-8"),
        (CLEAN.replace("  type: camera", "  <<: {type: camera, serial: 1}"), "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace("\n", "  # 37 \u2103, \u201cdon\u2019t\u201d\r"), "utf-8"),
        (CLEAN.replace("données/", "données\\"), "utf-8"),
        (CLEAN.replace("données/dark.h5", "'.\\données\\dark.h5'"), "utf-8"),
        (CLEAN.replace("  type: camera", "  <<: [{type: camera}, {type: files}]"), "utf-8"),
        (f"---\n{CLEAN}stream:\ndevice: ~\n", "utf-8"),
    ],
)
def test_other_ways_to_type_or_save_it(tmp_path, text, encoding):
    assert load(tmp_path, text, encoding).model_dump() == load(tmp_path, CLEAN).model_dump()


@pytest.mark.parametrize("word", ["nan", "NaN", "NAN", ".nan"])
def test_nan_may_be_spelt_in_any_usual_way(tmp_path, word):
    assert load(tmp_path, f"processing:\n  fill: {word}\n").processing.fill == "nan"


def test_a_dark_in_double_quotes_gets_the_hint_for_windows_paths(tmp_path):
    with pytest.raises(ConfigError, match=r":2: processing.dark: .* Write a Windows path without"):
        load(tmp_path, 'processing:\n  dark: "D:\\new\\table.png"\n')


def test_a_count_may_have_an_exponent_and_a_name_keeps_one(tmp_path):
    text = CLEAN.replace("030", "1e3").replace("  dark:", "  average: 1.5E+2\n  dark:")
    config = load(tmp_path, text)
    assert (config.source.serial, config.processing.average) == ("1e3", 150)


def test_paths_start_at_the_config_or_at_home(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    (folder := tmp_path / "偏光 (copy 2)").mkdir()
    load(folder, "source: {type: files, path: [~/a.png, ../b.png, run \u2013 2/c.png]}")
    monkeypatch.chdir(tmp_path)
    paths = load_config(Path(folder.name, "lab.yaml")).source.path
    expected = [tmp_path / "home/a.png", tmp_path / "b.png", folder / "run \u2013 2/c.png"]
    assert [path.resolve() for path in paths] == [path.resolve() for path in expected]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(9))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("exposure_us", "exposure"), ":4: source.exposure: .*mean 'exposure_us'"),
        (CLEAN.replace("processing", "procesing"), ":7: procesing: .*mean 'processing'"),
        (CLEAN.replace("camera", "camra"), ":2: source.type: .*mean 'camera'"),
        (CLEAN.replace("  type: camera\n", ""), ":1: source: needs the key 'type'"),
        (CLEAN.replace("1e3", "1,5"), ":4: source.exposure_us: should be a positive number"),
        (CLEAN.replace("aop", "aopp"), ":10: outputs.1: .*mean 'aop'"),
        (CLEAN.replace("aop", "fast_axis"), ":10: outputs: unknown output 'fast_axis'"),
        (CLEAN.replace("135", "45"), ":8: processing.layout: .*once each"),
        (CLEAN.replace("  dark:", "  binning: 2\n  dark:"), ":9: processing.binning: .*DoFP"),
        (
            CLEAN.replace("serial: 030", "trigger: software"),
            ":3: source.trigger: only a polarimeter",
        ),
        (CLEAN + "device: gpu\n", ":11: device: .*auto, cpu, cuda"),
        (CLEAN + "outputs: [dolp]\n", ":11: outputs was already set in line 10"),
        (CLEAN + "stream: 5555\n", ":11: stream: should be a section"),
        (CLEAN + "stream: {endpoint: 5555}\n", ":11: stream.endpoint: .*tcp://127.0.0.1:5555"),
        ("source: {type: files}", ":1: source: needs the key 'path'"),
        ('source:\n  path: "C:\\Users\\lab"', ":2: .*Windows path"),
        ('source:\n  type: files\n  path: "D:\\new\\a.png"', ":3: source.path: .*Windows path"),
        (CLEAN.replace("030", "\u201c030\u201d"), ":3: .* is a curly quote"),
        (CLEAN.replace("[0, 45]", "[0, \u201345]"), ":8: .* is not a minus sign"),
        (CLEAN.replace("type: ", "type:\xa0"), ":2: .* is not a plain space"),
        (CLEAN.replace("  dark", "\xa0\xa0dark"), ":9: .* is not a plain space"),
        (CLEAN.replace("serial: ", "serial\uff1a"), ":3: .* is not a plain colon"),
        (CLEAN.replace("serial: ", "serial:"), ":3: should be `key: value`, with a space"),
        (CLEAN.replace("serial:", "serial ="), ":3: should be `key: value`"),
        (CLEAN.replace("  serial", "   serial"), ":3: .*Indent a section's keys alike"),
        (CLEAN.replace("  serial", " serial"), ":3: .*Indent a section's keys alike"),
        (f"```yaml\n{CLEAN}```", ":1: a code fence"),
        ("processing:\n  average: 1.25e1", ":2: processing.average: should be a valid integer"),
        ("processing:\n  <<: {average: 1e1}", "processing: should be a valid integer"),
        ("source:\n\ttype: camera", ":2: a tab"),
        ("processing:\n  transform: {rotate: 22,5}", ":2: '5' has no value.*point"),
        ("processing: {dark:80, average: 2}", ":1: 'dark:80' has no value.*space"),
        ("source:\n  path: *.png", ":2: .*needs quotes"),
        (CLEAN + "---\ndevice: cpu", ":11: a config is one document"),
        ("a: &a {<<: *a}", "nest 16 deep"),
        ("processing:\n  fill: mirorr", ":2: processing.fill: should be a number, nan, identity"),
        ("", ":1: a config holds sections"),
        ("a: " + "[" * 50_000, "nest 16 deep"),
        ("a: &a [*a]", "nest 16 deep"),
        (BOMB, "20,000 values"),
        (f"a: [&a {'x' * 100_000}, *a, *a]", "256 KiB, counting every use"),
        ("#" * 300_000, "too large"),
    ],
    ids=lambda value: value[-20:],
)
def test_mistakes_give_the_file_line_and_key(tmp_path, text, message):
    with pytest.raises(ConfigError, match=f"lab.yaml.*{message}"):
        load(tmp_path, text)


def test_text_that_is_not_unicode_and_a_missing_file(tmp_path):
    with pytest.raises(ConfigError, match=r"lab.yaml:9: .*UTF-8"):
        load(tmp_path, CLEAN, "cp1252")
    with pytest.raises(ConfigError, match=r"absent.yaml: No such file"):
        load_config(tmp_path / "absent.yaml")


def test_flags_override_only_what_they_name(tmp_path):
    config = load(tmp_path, CLEAN)
    flagged = config.with_flags(
        outputs=None, processing={"method": "bicubic", "transform": {"flip": None}}
    )
    assert flagged.processing == config.processing.model_copy(update={"method": "bicubic"})
    assert flagged.outputs == ["s0", "aop"]
    with pytest.raises(InputError, match="--min-signal: should be greater"):
        config.with_flags(processing={"min_signal": "-1"})


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "configs").glob("*.yaml")), ids=lambda p: p.name
)
def test_the_shipped_configs_load(path):
    assert load_config(path).source is not None
