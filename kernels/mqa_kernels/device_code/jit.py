"""Variants of `triton.jit`."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import triton
import triton.language as tl


def kernel(function: Callable[..., None], unaligned: Sequence[str] = ()) -> Any:
    """An entry point whose integer arguments never cause a compile.

    Left alone, Triton compiles one variant for the value 1, one for multiples of 16 and a third.
    Nor does the alignment of the pointers named in `unaligned`.
    """
    kinds = function.__annotations__.items()
    return triton.jit(
        function,
        do_not_specialize=[name for name, kind in kinds if kind is tl.int32 or kind is tl.int64],
        do_not_specialize_on_alignment=unaligned,
    )


@cache
def in_gluon(entry: Any) -> Any:
    """The same entry point, compiled as Gluon. It may compute only with scalars itself."""
    from triton.experimental import gluon

    return gluon.jit(
        entry.fn,
        do_not_specialize=entry.do_not_specialize,
        do_not_specialize_on_alignment=entry.do_not_specialize_on_alignment,
    )


def index_map(function: Callable[..., Any]) -> Any:
    """Makes one of the plain Python functions in `formats` callable from device code."""
    return function if triton.knobs.runtime.interpret else triton.jit(function)
