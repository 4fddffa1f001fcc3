"""Prints a program as a CUDA kernel, in the phases that `cuda_tiling` plans."""

from collections.abc import Iterator, Sequence, Set
from itertools import count

from malus.kernels.cuda_arithmetic import BRANCHLESS_ARITHMETIC, IEEE_ARITHMETIC
from malus.kernels.cuda_tiling import VECTOR_LENGTH, WARP_SIZE, Offset, Phase, Tiling
from malus.kernels.cuda_values import (
    VECTOR_TYPES,
    ZERO,
    Scope,
    format_parameter,
    format_pointer,
    get_c_type,
)
from malus.kernels.maths import minimum, mirrored, repeating
from malus.kernels.program import HEIGHT, WIDTH, Program, Store
from malus.kernels.values import COLUMN, ROW, Value, constant

_INPUT_OPS = ("load", "word", "row", "column")
"""The values that depend on a pixel's position other than through their arguments."""


def generate_source(program: Program, tiling: Tiling, aligned_arrays: Set[str]) -> str:
    """Return the source of `kernel`, whose one argument holds `program.parameters`, 8 bytes each.

    The grid's x counts tiles across, and its y and z together count tiles down, sample by sample.
    The arrays named in `aligned_arrays` are accessed as vectors.
    """
    shape = tiling.output_phase.shape
    tile_height, tile_width = shape.tile_size
    members, lines = [], []
    for parameter in program.parameters:
        name, kind = format_parameter(parameter.name), parameter.kind
        c_type = "char*" if name.endswith("_address") else "long long" if kind == "int" else kind
        members.append(f"__align__(8) {c_type} {name};")
        lines.append(f"{c_type} {name} = arguments.{name};")
    lines += [
        "const int height = p_height, width = p_width;",
        "unsigned tile_row = blockIdx.z * gridDim.y + blockIdx.y;",
        "if (tile_row >= arguments.tile_row_count) return;",
    ]
    if program.batched:
        lines += [
            f"const unsigned tiles_down = (height - 1U) / {tile_height} + 1;",
            "const unsigned sample = tile_row / tiles_down;",
            "tile_row -= sample * tiles_down;",
            "p_count_address += 4LL * sample;",
            *(f"p_{a.name}_address += sample * p_{a.name}_sample_stride;" for a in program.arrays),
        ]
    lines.append(f"const int top = tile_row * {tile_height}, left = blockIdx.x * {tile_width};")
    if tiling.shared_length:
        lines.append(f"__shared__ __align__(16) float stages[{tiling.shared_length}];")
    printer = _KernelPrinter(program, tiling, aligned_arrays)
    lines += printer.print_phases(tiling.stage_phases, {}, may_branch=True)
    return "\n".join([
        BRANCHLESS_ARITHMETIC if tiling.reach else IEEE_ARITHMETIC,
        "struct Arguments {", *members, "long long tile_row_count;", "};",
        f'extern "C" __global__ void __launch_bounds__({shape.thread_count})',
        "kernel(const Arguments arguments) {", *lines, "}", "",
    ])  # fmt: skip


def _is_mask(stage: Value) -> bool:
    """Whether it is 1 at flagged pixels and 0 elsewhere, so 0 all over most tiles."""
    expected = [("constant", constant(number).detail) for number in (1.0, 0.0)]
    return stage.op == "where" and [(v.op, v.detail) for v in stage.args[1:]] == expected


class _KernelPrinter:
    def __init__(self, program: Program, tiling: Tiling, aligned_arrays: Set[str]) -> None:
        self.program, self.tiling, self.aligned_arrays = program, tiling, aligned_arrays
        self.repeats = program.repeats
        self.names: Iterator[str] = (f"v{index}" for index in count())

    def print_phases(
        self, phases: Sequence[Phase], is_zero: dict[Value, bool], may_branch: bool
    ) -> list[str]:
        """Print `phases` and the output phase.

        `is_zero` has the stages that are computed by now, and whether each is known to be 0. After
        the first phase with masks, the rest is printed twice. Tiles without a flagged pixel take
        the second version, which omits the filters on the masks.
        """
        if not phases:
            return self._print_outputs(is_zero)
        phase, *later_phases = phases
        masks = [stage for stage in phase.roots if may_branch and _is_mask(stage)]
        lines, is_zero = self._print_stages(phase, masks, is_zero)
        if not masks:
            return [
                *lines,
                "__syncthreads();",
                *self.print_phases(later_phases, is_zero, may_branch),
            ]
        return [
            "bool flagged = false;",
            *lines,
            "if (__syncthreads_or(flagged)) {",
            *self.print_phases(later_phases, is_zero, may_branch=False),
            "} else {",
            *self.print_phases(
                later_phases, is_zero | dict.fromkeys(masks, True), may_branch=False
            ),
            "}",
        ]

    def _print_stages(
        self, phase: Phase, masks: Sequence[Value], is_zero: dict[Value, bool]
    ) -> tuple[list[str], dict[Value, bool]]:
        patch, is_zero = _PatchPrinter(self, phase, is_zero), dict(is_zero)
        body = patch.body
        for row in range(phase.shape.patch_rows):
            for stage in phase.roots:
                names = patch.evaluate_row(stage, row)
                is_zero[stage] = set(names) == {ZERO}
                if not is_zero[stage]:
                    vector = patch.format_stage_vector(stage, row, 0)
                    body.lines.append(f"{vector} = make_float4({', '.join(names)});")
                if stage in masks:
                    flags = patch.evaluate_row(stage.args[0], row)
                    body.lines.append(f"flagged |= {' | '.join(flags)};")
        return patch.print_patch(f"threadIdx.x < {phase.shape.thread_count}"), is_zero

    def _print_outputs(self, is_zero: dict[Value, bool]) -> list[str]:
        phase, counted = self.tiling.output_phase, self.program.count
        patch = _PatchPrinter(self, phase, is_zero)
        lines = patch.body.lines
        lines.append("int count = 0;")
        for row in range(phase.shape.patch_rows):
            for store in self.program.stores:
                lines += self._print_store(store, row, patch.evaluate_row(store.value, row))
            if counted is not None:
                for column, name in enumerate(patch.evaluate_row(counted, row)):
                    lines.append(f"count += {_format_is_inside(row, column)} & {name};")
        lines.append("if (count) atomicAdd((int*)p_count_address, count);")
        return patch.print_patch("x < width && y < height")

    def _print_store(self, store: Store, row: int, names: list[str]) -> list[str]:
        array, plane, _ = store
        if array.name in self.aligned_arrays:
            pointer = format_pointer(array, plane, offset=(row, 0), vector=True)
            vector = f"make_{VECTOR_TYPES[array.dtype]}({', '.join(names)})"
            return [f"if ({_format_is_inside(row, 0)}) *({pointer}) = {vector};"]
        return [
            f"if ({_format_is_inside(row, column)}) "
            f"*({format_pointer(array, plane, offset=(row, column))}) = {name};"
            for column, name in enumerate(names)
        ]


def _format_is_inside(row: int, column: int) -> str:
    """Return the test that a pixel of the patch lies in the image, as its first pixel does."""
    tests = [f"(y + {row} < height)"] if row else []
    if column:
        tests.append(f"(x + {column} < width)")
    return " & ".join(tests) or "true"


class _PatchPrinter:
    """Prints one thread's work in one phase.

    In a filter, all inputs are read first: as vectors at constant offsets if the patch lies inside
    the image, else one by one with the border continued. The arithmetic is the same for both.
    """

    def __init__(self, kernel: _KernelPrinter, phase: Phase, is_zero: dict[Value, bool]) -> None:
        self._kernel, self._phase, self._is_zero = kernel, phase, is_zero
        self._tiling = kernel.tiling
        self.body = Scope(kernel.names, self._resolve)
        self._addresses = Scope(kernel.names)
        self._addresses.lines = self.body.lines
        self._interior, self._border = Scope(kernel.names), Scope(kernel.names)
        self._declarations: list[str] = []
        self._input_offsets: list[Offset] = []

    def evaluate_row(self, value: Value, row: int) -> list[str]:
        """Return the names of `value` along one row of the patch."""
        columns = range(self._phase.shape.patch_columns)
        return [self.body.evaluate(value, (row, column)) for column in columns]

    def format_stage_vector(self, stage: Value, row: int, column: int) -> str:
        index = self._tiling.origins[stage] + row * self._tiling.pitch + column
        return f"*(float4*)(stages + patch_index + {index})"

    def print_patch(self, condition: str) -> list[str]:
        """Return the phase's statements, for the threads that meet `condition`."""
        shape, (row_margin, column_margin) = self._phase.shape, self._phase.margin
        across, down = (
            f"threadIdx.x % {shape.threads_across}",
            f"threadIdx.x / {shape.threads_across}",
        )
        if shape.warp_columns < min(shape.threads_across, WARP_SIZE):
            warp_rows = WARP_SIZE // shape.warp_columns
            warps_across = shape.threads_across // shape.warp_columns
            warp, lane = f"threadIdx.x / {WARP_SIZE}", f"threadIdx.x % {WARP_SIZE}"
            across = (
                f"{warp} % {warps_across} * {shape.warp_columns} + {lane} % {shape.warp_columns}"
            )
            down = f"{warp} / {warps_across} * {warp_rows} + {lane} / {shape.warp_columns}"
        return [
            "{",
            f"const int patch_top = (int)({down}) * {shape.patch_rows} - {row_margin};",
            f"const int patch_left = (int)({across}) * {shape.patch_columns} - {column_margin};",
            f"const int patch_index = patch_top * {self._tiling.pitch} + patch_left;",
            "const int y = top + patch_top, x = left + patch_left;",
            f"if ({condition}) {{",
            *self._print_input_reads(),
            *self.body.lines,
            "}}",
        ]

    def _print_input_reads(self) -> list[str]:
        if not self._input_offsets:
            return []
        rows, columns = zip(*self._input_offsets, strict=True)
        last_column = max(columns) | (VECTOR_LENGTH - 1)
        is_interior = (
            f"(y + {min(rows)} >= 0) & (y + {max(rows)} < height) & "
            f"(x + {min(columns)} >= 0) & (x + {last_column} < width)"
        )
        return [
            *self._declarations,
            f"if ({is_interior}) {{", *self._interior.lines, "} else {", *self._border.lines, "}",
        ]  # fmt: skip

    def _resolve(self, value: Value, offset: Offset) -> str | None:
        row, column = offset
        if value in self._is_zero:
            if self._is_zero[value]:
                return ZERO
            return self.body.read_component(
                "float4", lambda first: self.format_stage_vector(value, row, first), column
            )
        if self._is_pattern_position(value):
            position = f"y + {row}" if value.args[0] is ROW else f"x + {column}"
            return self.body.define("int", f"({position}) & {value.args[1].detail}")
        if value.op not in _INPUT_OPS:
            return None
        if value.op == "load" and value.detail[0].strides is not None:  # All pixels share it.
            return self._addresses.read_input(value, constant(0, "int"), constant(0, "int"))
        if self._tiling.reach:
            return self._read_filter_input(value, offset)
        # Past the last row, whose results are not stored, any pixel will do.
        clamped_row = minimum(ROW + row, HEIGHT - 1) if row else ROW
        return self._addresses.read_input(value, clamped_row, COLUMN)

    def _is_pattern_position(self, value: Value) -> bool:
        """Whether it is low bits of the row or column that continuing the border leaves unchanged.

        The compiler knows those for each pixel of a patch, so selections by them cost nothing.
        """
        if value.op != "and" or value.args[0] not in (ROW, COLUMN):
            return False
        mask, period = value.args[1], 4 if self._kernel.repeats else 2
        return mask.op == "constant" and bool(0 <= mask.detail < period)

    def _read_filter_input(self, value: Value, offset: Offset) -> str:
        row, column = ROW + offset[0], COLUMN + offset[1]
        if value.op == "load" and value.detail[0].name in self._kernel.aligned_arrays:
            array, plane = value.detail

            def format_load(first: int) -> str:
                pointer = format_pointer(array, plane, offset=(offset[0], first), vector=True)
                return f"__ldg({pointer})"

            inside = self._interior.read_component(
                VECTOR_TYPES[array.dtype], format_load, offset[1]
            )
        else:
            inside = self._interior.read_input(value, row, column)
        if self._kernel.repeats:
            row, column = repeating(row, HEIGHT), repeating(column, WIDTH)
        else:
            reach = self._tiling.reach
            row, column = mirrored(row, HEIGHT, reach), mirrored(column, WIDTH, reach)
        name = next(self._kernel.names)
        self._declarations.append(f"{get_c_type(value.kind)} {name};")
        self._interior.lines.append(f"{name} = {inside};")
        self._border.lines.append(f"{name} = {self._border.read_input(value, row, column)};")
        self._input_offsets.append(offset)
        return name
