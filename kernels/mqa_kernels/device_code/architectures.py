"""All that the Gluon kernels know of a GPU: its register layouts, its matrix call and its load.

A layout decides which lane holds an element, never what a program computes. So one body means the
same on every GPU here, and what it is shown to do on one is evidence for the rest.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

Layout: TypeAlias = Any
Warps: TypeAlias = tuple[int, int]
"""Along the rows and the columns of a product."""


@dataclass(frozen=True)
class Order:
    """How the summed axis of an operand is shared among lanes."""

    lanes: int
    taken: int
    """Neighbours that an instruction takes from a lane."""
    loaded: int
    """Neighbours that a load gives it."""
    words: int
    """The same, in 32-bit words."""


class Instruction(NamedTuple):
    depth: int
    taken: int


@dataclass(frozen=True)
class Architecture:
    """Its name alone stands for it in Triton's cache."""

    name: str
    lanes: int = field(repr=False)
    depth_lanes: int = field(repr=False)
    """Lanes among which an operand's summed axis is shared out."""
    halves: Instruction = field(repr=False)
    """For 16-bit operands. It takes what a product leaves in a lane, so products can be chained."""
    quarters: Instruction = field(repr=False)
    """For FP8 and FP4."""
    product: Callable[[Warps, int], Layout] = field(repr=False)
    """The layout of a product whose instructions have this depth."""
    multiply: Any = field(repr=False)
    """`(a, b, addend)`"""
    load: Any = field(repr=False)
    """`(pointer, offsets)`, with offsets of 32 bits."""
    multiply_scaled: Any = field(default=None, repr=False)
    scale_layout: Any = field(default=None, repr=False)
    fp4_operand_depth: int = field(default=128, repr=False)
    """WMMA describes its FP4 operands in bytes."""

    def order(self, instruction: Instruction, depth: int, itemsize: int) -> Order:
        """For a summed axis this long, loaded 16 bytes to a lane if it has that many."""
        loaded = min(16 // itemsize, depth // self.depth_lanes)
        return Order(self.depth_lanes, instruction.taken, loaded, loaded * itemsize // 4)


def operands(product: Layout, width: int) -> tuple[Layout, Layout]:
    """The left and the right one, with `width` neighbours of the summed axis in a lane."""
    return gl.DotOperandLayout(0, product, width), gl.DotOperandLayout(1, product, width)


def constants(*values: object) -> list[Any]:
    """Triton 3.6 passes a layout from one device function to another only when so wrapped."""
    return [gl.constexpr(value) for value in values]


@gluon.jit
def _global_load(pointer: gl.tensor, offsets: gl.tensor) -> gl.tensor:
    return gl.load(pointer + offsets)


def _mma(warps: Warps, depth: int) -> Layout:
    return gl.NVMMADistributedLayout([2, 0], list(warps), [16, 8])


def _mfma(version: int, warps: Warps, depth: int) -> Layout:
    return gl.amd.AMDMFMALayout(version, [16, 16, depth], True, list(warps))


def _wmma(warps: Warps, depth: int) -> Layout:
    layout = partial(gl.amd.AMDWMMALayout, version=3, transposed=True, instr_shape=[16, 16, depth])
    if "warps_per_cta" in inspect.signature(gl.amd.AMDWMMALayout).parameters:  # Triton 3.6
        return layout(warps_per_cta=list(warps))
    rows, columns = ([1 << bit for bit in range(count.bit_length() - 1)] for count in warps)
    return layout(warp_bases=[[0, n] for n in columns] + [[m, 0] for m in rows])


def _gfx942() -> Architecture:
    from triton.experimental.gluon.language.amd import cdna3

    return Architecture(
        "gfx942",
        lanes=64,
        depth_lanes=4,
        halves=Instruction(depth=16, taken=4),
        quarters=Instruction(depth=32, taken=8),
        product=partial(_mfma, 3),
        multiply=cdna3.mfma,
        load=cdna3.buffer_load,
    )


def _gfx950() -> Architecture:
    from triton.experimental.gluon.language.amd import cdna4

    return replace(
        _gfx942(),
        name="gfx950",
        halves=Instruction(depth=32, taken=4),
        quarters=Instruction(depth=128, taken=16),
        product=partial(_mfma, 4),
        multiply_scaled=cdna4.mfma_scaled,
        scale_layout=cdna4.get_mfma_scale_layout,
    )


def _gfx1250() -> Architecture:
    from triton.experimental.gluon.language.amd import gfx1250

    return Architecture(
        "gfx1250",
        lanes=32,
        depth_lanes=2,
        halves=Instruction(depth=32, taken=8),
        quarters=Instruction(depth=128, taken=16),
        product=_wmma,
        multiply=gfx1250.wmma,
        load=gfx1250.buffer_load,
        multiply_scaled=gfx1250.wmma_scaled,
        scale_layout=gfx1250.get_wmma_scale_layout,
        fp4_operand_depth=64,
    )


def _sm_90() -> Architecture:
    from triton.experimental.gluon.language.nvidia import ampere

    return Architecture(
        "sm_90",
        lanes=32,
        depth_lanes=4,
        halves=Instruction(depth=16, taken=2),
        quarters=Instruction(depth=32, taken=4),
        product=_mma,
        multiply=ampere.mma_v2,
        load=_global_load,
    )


@cache
def architecture(name: str) -> Architecture:
    """Imports only this GPU's part of Gluon, because a build of Triton may lack another's."""
    return {"gfx942": _gfx942, "gfx950": _gfx950, "gfx1250": _gfx1250, "sm_90": _sm_90}[name]()
