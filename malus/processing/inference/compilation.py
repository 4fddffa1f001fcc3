"""Compiles the executor's CUDA sources, once for each set of macro values."""

from functools import cache
from typing import Any


@cache
def compile_kernel(cupy: Any, source: str, name: str, **macros: int | str) -> Any:
    """Return the kernel `name` of `source`, with `macros` defined, as a `cupy.RawKernel`."""
    definitions = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    # Without contraction, the only fused products are the source's explicit ones.
    return cupy.RawKernel(definitions + source, name, options=("--fmad=false",))
