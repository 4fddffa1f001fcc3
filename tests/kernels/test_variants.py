"""The code for large images gives the bits of the plainest code, into any layout of outputs."""

import llvmlite.binding as llvm
import numpy as np
import pytest

import malus
from malus.kernels import cpu, launch
from tests.processing.test_dofp import pack
from tests.support import oracle

GUARD_BYTE = 0xA5


class WideTarget(cpu.Target):
    """Runs the code for AVX-512 on any x86 processor: LLVM splits its vectors."""

    lanes = 16


def demosaic_mono(random, shape, **keywords):
    mosaic = random.integers(0, 256, shape, np.uint8)
    names, count = ("s0", "dolp", "aop", "saturated"), np.zeros(1, np.int32)
    maps = malus.demosaic(mosaic, names, colour="mono", count=count, **keywords)
    assert count[0] == maps["saturated"].sum() > 0
    return maps


def demosaic_packed(random, shape, **keywords):
    words = random.integers(0, 4096, (shape[0], shape[1] // 2 * 2), np.uint16)
    return malus.demosaic(
        pack(words, "12p"), ("i0", "s1"), packing="12p", saturation=4090, **keywords
    )


def demosaic_colour(random, shape, **keywords):
    mosaic = random.integers(0, 1024, shape, np.uint16)
    return malus.demosaic(mosaic, ("s0", "dolp"), colour="GBRG", saturation=1023, **keywords)


def rotate_stokes(random, shape, **keywords):
    maps = {name: random.uniform(0, 1, shape).astype("f4")[::-1] for name in ("s0", "s1", "s2")}
    return malus.rotate(maps, 30, outputs=("s0", "aop"), **keywords)


def normalize_mueller(random, shape, **keywords):
    matrices = oracle.random_mueller(random, shape).astype(np.float32)
    return malus.decompose(matrices, "mueller_normalized", **keywords)


def allocate_guarded(like, byte_offset, row_padding):
    """Return an array that starts `byte_offset` past a cache line, and the bytes around it."""
    shape = (*like.shape[:-1], like.shape[-1] + row_padding)
    nbytes = np.prod(shape) * like.itemsize
    memory = np.full(nbytes + 512, GUARD_BYTE, np.uint8)
    start = 128 + -memory.ctypes.data % 64 + byte_offset
    array = memory[start : start + nbytes].view(like.dtype).reshape(shape)
    return array[..., : like.shape[-1]], memory


@pytest.mark.parametrize("target_type", [cpu.Target, WideTarget])
@pytest.mark.parametrize(
    "compute", [demosaic_mono, demosaic_packed, demosaic_colour, rotate_stokes, normalize_mueller]
)
def test_specialised_code_matches_plain_code(monkeypatch, compute, target_type):
    if not cpu.host().has_avx:
        pytest.skip("this processor has no AVX")
    layouts = [((13, 1072), 0, 0), ((9, 543), 4, 0), ((10, 548), 52, 3), ((6, 128), 16, 0)]
    with monkeypatch.context() as plain:
        plain.setattr(cpu, "lower_program", lambda program, **_: program)
        launch._compile.cache_clear()
        expected = [compute(np.random.default_rng(0), shape) for shape, *_ in layouts]

    modes, printer_type, target = set(), cpu.Printer, target_type(*cpu.host())
    monkeypatch.setattr(cpu, "host", lambda: target)
    monkeypatch.setattr(cpu, "CACHE_BYTES", 0)
    monkeypatch.setattr(cpu, "MIN_SPECIALISED_PIXELS", 0)
    monkeypatch.setattr(cpu, "Printer", lambda p, v: (modes.add(v.stores), printer_type(p, v))[1])
    launch._compile.cache_clear()
    for maps, (shape, *layout) in zip(expected, layouts, strict=True):
        guarded = {name: allocate_guarded(array, *layout) for name, array in maps.items()}
        compute(np.random.default_rng(0), shape, out={n: g[0] for n, g in guarded.items()})
        for name, (array, memory) in guarded.items():
            np.testing.assert_array_equal(array, maps[name], f"{name} of {shape}")
            array.view(np.uint8)[...] = GUARD_BYTE
            assert (memory == GUARD_BYTE).all()
    launch._compile.cache_clear()
    assert "buffered" in modes
    if target.lanes == 8:  # Its vectors are half a cache line.
        assert "direct" not in modes
    elif compute is not rotate_stokes:
        assert "direct" in modes


def test_gather_from_plane_spanning_over_2_gib(tmp_path):
    image = np.random.default_rng(1).uniform(0, 1, (5, 40)).astype(np.float32)
    sparse_file = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(5, 1 << 28))
    sparse_file[:, :40] = image
    found, expected = (malus.rotate(a, 10, kind="plain") for a in (sparse_file[:, :40], image))
    np.testing.assert_array_equal(found, expected)


def test_max_isa_removes_avx_512(monkeypatch):
    features = llvm.FeatureMap(avx=True, avx2=True, avx512f=True, avx512bw=True)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
    monkeypatch.delenv("MALUS_MAX_ISA", raising=False)
    assert cpu.host.__wrapped__().lanes == 16
    monkeypatch.setenv("MALUS_MAX_ISA", "avx2")
    assert cpu.host.__wrapped__().features == "+avx,+avx2,-avx512bw,-avx512f"
    monkeypatch.setenv("MALUS_MAX_ISA", "sse")
    with pytest.raises(malus.MalusError, match="MALUS_MAX_ISA is 'sse'"):
        cpu.host.__wrapped__()


def add_parameters(image, left, count):
    return {"total": image.here().at(0, 1) + image.here().at(0, -1) + left + count}


def test_parameter_names_do_not_collide_with_generated_names():
    total = np.empty((3, 20), np.float32)
    inputs = {"image": np.ones_like(total), "left": 10.0, "count": 100.0}
    launch.launch(add_parameters, (), inputs, {"total": total})
    assert (total == 112).all()
