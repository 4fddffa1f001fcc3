import llvmlite.binding as llvm
import numpy as np
import pytest

import malus
from malus.kernels import cpu, maths
from malus.kernels.cpu_lowering import lower_program
from malus.kernels.cuda_source import generate_source
from malus.kernels.cuda_tiling import plan_tiling
from malus.kernels.launch import launch
from malus.kernels.llvm_loops import Printer, Variant
from tests.support import oracle


def functions(x, y):
    cos, sin = maths.cos_sin(x.here())
    return {
        "atan2": maths.atan2(y.here(), x.here()),
        "cos": cos,
        "sin": sin,
        "log2": maths.log2(abs(x.here())),
    }


def test_polynomials_are_as_good_as_they_say(backend):
    x, y = np.random.default_rng(0).normal(size=(2, 300, 301)).astype(np.float32)
    out = backend.send({name: np.empty_like(x) for name in ("atan2", "cos", "sin", "log2")})
    launch(functions, (), backend.send({"x": x, "y": y}), out)
    found, x = backend.fetch(out), x.astype(float)
    np.testing.assert_allclose(np.radians(found["atan2"]), np.arctan2(y, x), atol=1e-6, rtol=0)
    np.testing.assert_allclose(
        found["cos"] + 1j * found["sin"], np.exp(2j * np.pi * x), atol=1e-6, rtol=0
    )
    np.testing.assert_allclose(found["log2"], np.log2(np.abs(x)), atol=1e-6)


@pytest.fixture
def programs(monkeypatch):
    """The programs that are run from here on."""
    seen, call = [], cpu.CpuKernel.__call__
    monkeypatch.setattr(
        cpu.CpuKernel, "__call__", lambda k, *a: (seen.append(k._program), call(k, *a))
    )
    return seen


def test_only_what_is_asked_for_is_computed(programs):
    M = oracle.random_mueller(np.random.default_rng(1), (4, 20))
    for name in ("intensity", "diattenuation", "depolarization", "fast_axis"):
        malus.decompose(M, name)
    tilings = [plan_tiling(program) for program in programs]
    sources = [generate_source(*pair, set()) for pair in zip(programs, tilings, strict=True)]
    lengths = [
        source.count("\nconst ") / tiling.output_phase.shape.patch_rows
        for source, tiling in zip(sources, tilings, strict=True)
    ]
    assert lengths == sorted(set(lengths))
    assert "= take_root" in sources[1] and "= take_root" not in sources[0]


@pytest.mark.parametrize(
    ("triple", "name", "variant", "wanted", "unwanted"),
    [
        (
            "x86_64-pc-linux-gnu",
            "haswell",
            Variant(8, 512, "buffered", True, True, True),
            "vmovntps\t%ymm",
            "zmm",
        ),
        ("x86_64-pc-windows-msvc", "haswell", Variant(8, 512), "ymm", "zmm"),
        (
            "x86_64-pc-linux-gnu",
            "skylake-avx512",
            Variant(16, 512, "direct", True, True, True),
            "vmovntps\t%zmm",
            "call",
        ),
        (
            "aarch64-unknown-linux-gnu",
            "cortex-a72",
            Variant(8, 512, row_phases=True, column_phases=True),
            ".4s",
            "\tbl\t",
        ),
    ],
)
def test_other_processors_get_vector_code(programs, triple, name, variant, wanted, unwanted):
    M = oracle.random_mueller(np.random.default_rng(2), (4, 20)).astype(np.float32)
    malus.demosaic(np.ones((4, 30), np.uint8), packing="12p", count=np.zeros(1, np.int32))
    malus.decompose(M)
    malus.rotate(M, 5)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for program in programs:
        machine = llvm.Target.from_triple(triple).create_target_machine(cpu=name)
        assembly = machine.emit_assembly(
            llvm.parse_assembly(
                Printer(lower_program(program, staged_offsets=True), variant).text()
            )
        )
        assert wanted in assembly
        assert unwanted not in assembly
