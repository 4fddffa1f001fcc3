"""Code for Windows, which a JIT has to link against whatever it calls."""

import re

import llvmlite.binding as llvm
import numpy as np

import malus
from malus.kernels import cpu
from malus.kernels.cpu_lowering import lower_program
from malus.kernels.llvm_loops import Printer, Variant
from malus.optics.outputs import MUELLER


def test_a_kernel_needs_nothing_from_outside_but_the_stack_probe(monkeypatch):
    """LLVM finds `__chkstk` in ntdll. Any name that it couldn't find would abort the process."""
    programs = []
    monkeypatch.setattr(cpu.CpuKernel, "__call__", lambda k, *_: programs.append(k._program))
    malus.decompose(np.ones((4, 4, 2, 16), np.float32), MUELLER)
    malus.demosaic(np.ones((4, 30), np.uint8), packing="12p", count=np.zeros(1, np.int32))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple("x86_64-pc-windows-msvc-elf")  # What llvmlite uses there.
    machine, needed = target.create_target_machine("haswell", jit=True), set()
    for program in programs:
        variant = Variant(8, 512, "buffered", unrolled=True, row_phases=True, column_phases=True)
        text = Printer(lower_program(program, staged_offsets=True), variant).text()
        code = machine.emit_assembly(llvm.parse_assembly(text))
        needed |= set(re.findall(r"(?:movabsq\s+\$|callq\s+)([_a-z]\w+)", code))
    assert needed == {"__chkstk"}
