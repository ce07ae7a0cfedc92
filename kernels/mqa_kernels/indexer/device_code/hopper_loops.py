"""On Hopper, two ways to go over the tiles. Both give the same bits.

A step makes two products: a tile by both parts of four rows, or two tiles by one or two rows. The
ring arrives with all steps but one on their way, and `ahead` has the tiles of that one.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from mqa_kernels.indexer.device_code import hopper_int8 as int8
from mqa_kernels.indexer.device_code.hopper_heads import product_layout, sum_heads, twice_relu
from mqa_kernels.indexer.device_code.hopper_outliers import mark_of
from mqa_kernels.indexer.device_code.hopper_ring import fetch, find_tiles


@gluon.jit
def score_in_turn(
    work: gl.tuple,
    ring: gl.tuple,
    ahead: gl.tuple,
    parts: gl.tuple,
    outputs: gl.tuple,
    ROWS: gl.constexpr,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    """Waits for each product, which leaves registers for more programs to load and decode keys.

    Returns the marks of the tiles that have FP4 outliers, whose scores are wrong.
    """
    _, _, _, first_tile, stop_tile = work
    TILES: gl.constexpr = len(ahead)
    SLOTS: gl.constexpr = CONFIG.stages
    BY_KEY: gl.constexpr = gl.SliceLayout(1, outputs[0].type.layout)
    KEYS: gl.constexpr = gl.DotOperandLayout(0, product_layout(parts[0][0].shape[1]), 4)
    marks = gl.full([64, 4], 0, gl.int32, int8.by_group(64, 1))
    slot, free_slot = 0, SLOTS - TILES
    for tile in range(first_tile, stop_tile, TILES):
        async_copy.wait_group(SLOTS // TILES - 2)
        fetch(ring, free_slot, ahead, LAYOUT, CONFIG)
        ahead = find_tiles(work, tile + SLOTS, TILES, LAYOUT)
        for i in gl.static_range(TILES):
            if LAYOUT.fp4:
                words, exponents = int8.read_tile(ring, slot + i, LAYOUT)
                base, shifts = int8.split_exponents(exponents)
                marks |= gl.where(shifts > int8.MAX_SHIFT, mark_of(tile + i), 0)
                keys = gl.convert_layout(int8.to_int8(words, shifts), KEYS, assert_trivial=True)
            else:
                keys = ring.keys.index(slot + i)
            sums = _sum(_finish(_start(keys, parts[0])), parts[0], ROWS)
            # Always true. Without a branch, ptxas overlaps the two parts and runs out of registers.
            if ROWS == 4 and tile != -1:
                sums += _sum(_finish(_start(keys, parts[1])), parts[1], ROWS)
            if LAYOUT.fp4:
                scales = gl.convert_layout(int8.base_value(base), BY_KEY, assert_trivial=True)
            else:
                scales = 0.5 * ring.scales.index(slot + i).load(BY_KEY)
            _store(outputs, tile + i, sums, scales)
        slot, free_slot = (slot + TILES) & (SLOTS - 1), slot
    async_copy.wait_group(0)
    return gl.reduce(gl.reduce(marks, 1, _either), 0, _either)


@gluon.jit
def score_overlapped(
    work: gl.tuple,
    ring: gl.tuple,
    ahead: gl.tuple,
    parts: gl.tuple,
    outputs: gl.tuple,
    ROWS: gl.constexpr,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """In FP8 only. Each product runs while the heads of the one before it are summed.

    Programs that wait for their products fall into step, and the matrix units then idle while all
    of them sum.
    """
    _, _, _, first_tile, stop_tile = work
    TILES: gl.constexpr = len(ahead)
    SLOTS: gl.constexpr = CONFIG.stages
    BY_KEY: gl.constexpr = gl.SliceLayout(1, outputs[0].type.layout)
    first_part, second_part = parts[0], parts[len(parts) - 1]
    fetch(ring, SLOTS - TILES, ahead, LAYOUT, CONFIG)
    ahead = find_tiles(work, first_tile + SLOTS, TILES, LAYOUT)
    async_copy.wait_group(SLOTS // TILES - 1)
    slot, first = 0, _finish(_start(ring.keys.index(0), first_part))

    for tile in range(first_tile, stop_tile, TILES):
        first_scales = 0.5 * ring.scales.index(slot).load(BY_KEY)
        second_scales = 0.5 * ring.scales.index(slot + TILES - 1).load(BY_KEY)
        pending = _start(ring.keys.index(slot + TILES - 1), second_part)
        sums = _in_order(_sum(first, first_part, ROWS))
        if TILES == 2:
            _store(outputs, tile, sums, first_scales)
        second = _finish(pending)

        async_copy.wait_group(SLOTS // TILES - 2)
        slot, free_slot = (slot + TILES) & (SLOTS - 1), slot
        pending = _start(ring.keys.index(slot), first_part)
        fetch(ring, free_slot, ahead, LAYOUT, CONFIG)
        ahead = find_tiles(work, tile + TILES + SLOTS, TILES, LAYOUT)
        more = _sum(second, second_part, ROWS)
        _store(outputs, tile + TILES - 1, more if TILES == 2 else sums + more, second_scales)
        first = _finish(pending)
    async_copy.wait_group(0)


@gluon.jit
def _start(keys: gl.tensor, part: gl.tuple) -> gl.tensor:
    queries, _ = part
    COLUMNS: gl.constexpr = queries.shape[1]
    DOTS: gl.constexpr = gl.int32 if queries.dtype == gl.int8 else gl.float32
    unset = gl.full([64, COLUMNS], 0, DOTS, product_layout(COLUMNS))
    return hopper.warpgroup_mma(keys, queries, unset, use_acc=False, is_async=True)


@gluon.jit
def _finish(product: gl.tensor) -> gl.tensor:
    return hopper.warpgroup_mma_wait(deps=[product])


@gluon.jit
def _sum(dots: gl.tensor, part: gl.tuple, ROWS: gl.constexpr) -> gl.tensor:
    _, head_weights = part
    terms = int8.relu(dots) if dots.dtype == gl.int32 else twice_relu(dots)
    return sum_heads(terms, head_weights, ROWS)


@gluon.jit
def _store(outputs: gl.tuple, tile: gl.tensor, sums: gl.tensor, key_scales: gl.tensor) -> None:
    out, start, length = outputs
    first = tile * 64
    gl.store(out + first, sums * key_scales[:, None], (first - start).to(gl.uint32) < length)


@gluon.jit
def _in_order(values: gl.tensor) -> gl.tensor:
    """Keeps the compiler from putting off the work that made them until they are used."""
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [values], gl.float32, is_pure=False, pack=1
    )


@gluon.jit
def _either(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a | b
