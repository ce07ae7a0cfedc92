"""Which lanes hold what in the Gluon logits kernel."""

from dataclasses import dataclass, replace
from functools import cache

from mqa_kernels.device_code.architectures import (
    Architecture,
    Layout,
    Order,
    architecture,
    constants,
    operands,
)
from mqa_kernels.indexer.settings import LogitsSettings, Path


@dataclass(frozen=True)
class LogitsLayouts:
    arch: Architecture
    product: Layout
    """`[tile, heads]`"""
    order: Order
    key_words: Layout
    loaded_queries: Layout
    keys: Layout
    queries: Layout
    key_exponents: Layout | None
    query_exponents: Layout | None


@cache
def logits_layouts(
    name: str, path: Path, heads: int, width: int, settings: LogitsSettings
) -> LogitsLayouts:
    """Warps that the heads leave over share out the keys."""
    arch, head_warps = architecture(name), max(1, heads // settings.heads_per_warp)
    warps = (settings.num_warps // head_warps, head_warps)
    instruction = arch.quarters if path in ("fp8", "fp4") else arch.halves
    product = arch.product(warps, instruction.depth)
    parent = arch.product(warps, arch.fp4_operand_depth) if path == "fp4" else product
    order = arch.order(instruction, width, 1)
    both = operands(parent, order.taken)
    exponents = [None, None]
    if path == "fp4":
        sizes = (settings.tile, heads)
        exponents = [arch.scale_layout(x, [n, 4]) for x, n in zip(both, sizes, strict=True)]
    elif path == "fp4_float":
        # Each lane keeps its 16 bytes, as it does for a scaled instruction, and their one scale.
        order = replace(order, taken=16)
        exponents = [operands(parent, 1)[0]] * 2
    loaded = operands(parent, order.words)[0], operands(parent, order.loaded)[1]
    return LogitsLayouts(*constants(arch, product, order, *loaded, *both, *exponents))
