"""On Hopper, the warps that fill the ring with keys."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from mqa_kernels.device_code.gluon_paging import axes
from mqa_kernels.latent.device_code.gluon_strips import (
    LOWER_STRIPS,
    decode_strip,
    find_tile,
    load_strips,
    replace_strips,
)
from mqa_kernels.latent.device_code.hopper_ring import STAGES, await_tile, signal
from mqa_kernels.latent.device_code.keys import codes_at, scales_at
from mqa_kernels.latent.device_code.scores import bias_of

# Renamed after Triton 3.6.
copy_async = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)


@gluon.jit
def fill_ring(
    ring: gl.tuple,
    keys: gl.tuple,
    extra_keys: gl.tuple,
    SOURCE: gl.constexpr,
    EXTRA_SOURCE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    _fill(ring, keys, 0, SOURCE, CONFIG)
    if EXTRA_SOURCE is not None:
        _fill(ring, extra_keys, keys.tiles, EXTRA_SOURCE, CONFIG)


@gluon.jit
def _fill(
    ring: gl.tuple, keys: gl.tuple, before: gl.tensor, SOURCE: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """`before` counts the tiles of the sources that came earlier."""
    if SOURCE.fp8 is None:
        _copy_tiles(ring, keys, before, SOURCE, CONFIG)
    elif CONFIG.queries == 64:
        _convert_strips(ring, keys, before, SOURCE, CONFIG)
    else:
        _convert_tiles(ring, keys, before, SOURCE, CONFIG)


@gluon.jit
def _copy_tiles(
    ring: gl.tuple, keys: gl.tuple, before: gl.tensor, SOURCE: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """16-bit keys pass through no register, so both stages can be in flight."""
    COPIED: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [CONFIG.loader_warps, 1], [1, 0])
    for tile in range(keys.tiles):
        block, token = find_tile(keys, tile, COPIED, SOURCE, CONFIG)
        start = codes_at(keys.cache, block[:, None], token[:, None], SOURCE)
        stage, exists = (before + tile) % STAGES, block[:, None] >= 0
        columns = axes(64, 256, COPIED)[1]
        if CONFIG.queries == 64:
            # The lower half's stage comes free so late that there is only time to copy from L2.
            _prefetch(start, block, 256, 8, COPIED)

        await_tile(ring.upper_emptied, before + tile - STAGES)
        copy_async(ring.upper.index(stage), start + 256 + columns, exists)
        if CONFIG.head_dim > 512:
            copy_async(ring.rope.index(stage), start + 512 + axes(64, 64, COPIED)[1], exists)
        ring.bias.index(stage).store(bias_of(block))
        _signal_after_copies(ring.upper_filled.index(stage))

        await_tile(ring.lower_emptied, before + tile - STAGES)
        copy_async(ring.lower.index(stage), start + columns, exists)
        _signal_after_copies(ring.lower_filled.index(stage))
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _signal_after_copies(arrival: gl.shared_memory_descriptor) -> None:
    # This holds the barrier back until the thread's copies have landed.
    async_copy.mbarrier_arrive(arrival)
    signal(arrival)


@gluon.jit
def _convert_tiles(
    ring: gl.tuple, keys: gl.tuple, before: gl.tensor, SOURCE: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Keeps a whole tile in flight. The readers fence: a fence here would wait for its loads."""
    LOADED: gl.constexpr = CONFIG.layouts.loaded
    cache, found = keys.cache, find_tile(keys, 0, LOADED, SOURCE, CONFIG)
    ahead = find_tile(keys, 1, LOADED, SOURCE, CONFIG)
    upper = load_strips(cache, found, LOWER_STRIPS, CONFIG.head_dim // 64, SOURCE, CONFIG)
    lower = load_strips(cache, found, 0, LOWER_STRIPS, SOURCE, CONFIG)
    _prefetch_tile(cache, ahead, SOURCE, LOADED)
    for tile in range(keys.tiles):
        stage = (before + tile) % STAGES
        await_tile(ring.upper_emptied, before + tile - STAGES)
        ring.bias.index(stage).store(bias_of(found[0]))
        # Looked up here, the keys are found while the upper half is converted.
        beyond = find_tile(keys, tile + 2, LOADED, SOURCE, CONFIG)
        targets = _strips_of(ring.upper, stage)
        targets += (ring.rope.index(stage),)
        upper = replace_strips(upper, targets, cache, ahead, LOWER_STRIPS, SOURCE, CONFIG)
        signal(ring.upper_filled.index(stage))
        _prefetch_tile(cache, beyond, SOURCE, LOADED)

        await_tile(ring.lower_emptied, before + tile - STAGES)
        lower = replace_strips(
            lower, _strips_of(ring.lower, stage), cache, ahead, 0, SOURCE, CONFIG
        )
        signal(ring.lower_filled.index(stage))
        found, ahead = ahead, beyond


@gluon.jit
def _convert_strips(
    ring: gl.tuple, keys: gl.tuple, before: gl.tensor, SOURCE: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """The same, but loads two strips at a time, four ahead.

    Loads in flight take lines of the L1 cache, and the wide body's shared memory leaves it few.
    """
    LOADED: gl.constexpr = CONFIG.layouts.loaded
    STRIPS: gl.constexpr = CONFIG.head_dim // 64
    cache, found = keys.cache, find_tile(keys, 0, LOADED, SOURCE, CONFIG)
    ahead = find_tile(keys, 1, LOADED, SOURCE, CONFIG)
    first_four = load_strips(cache, found, LOWER_STRIPS, LOWER_STRIPS + 4, SOURCE, CONFIG)
    _prefetch_tile(cache, found, SOURCE, LOADED)
    _prefetch_tile(cache, ahead, SOURCE, LOADED)
    for tile in range(keys.tiles):
        stage = (before + tile) % STAGES
        await_tile(ring.upper_emptied, before + tile - STAGES)
        ring.bias.index(stage).store(bias_of(found[0]))
        beyond = find_tile(keys, tile + 2, LOADED, SOURCE, CONFIG)
        strips, targets = first_four, _strips_of(ring.upper, stage)
        if STRIPS > 8:
            targets += (ring.rope.index(stage),)
        targets += _strips_of(ring.lower, stage)
        for i in gl.static_range(STRIPS):
            strips += _load_pair(
                cache, found if i + 4 < STRIPS else ahead, LOWER_STRIPS + i + 4, SOURCE, CONFIG
            )
            if i == STRIPS - LOWER_STRIPS:
                signal(ring.upper_filled.index(stage))
                await_tile(ring.lower_emptied, before + tile - STAGES)
            strip = decode_strip(strips[i], cache, (LOWER_STRIPS + i) % STRIPS, SOURCE, CONFIG)
            targets[i].store(strip)
        signal(ring.lower_filled.index(stage))
        _prefetch_tile(cache, beyond, SOURCE, LOADED)
        first_four, found, ahead = strips[STRIPS:], ahead, beyond


@gluon.jit
def _load_pair(
    cache: gl.tuple, found: gl.tuple, TURN: gl.constexpr, CACHE: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """An even strip and the one after it, which may share its scale. An odd one brings none."""
    STRIPS: gl.constexpr = CONFIG.head_dim // 64
    FIRST: gl.constexpr = TURN % STRIPS
    STOP: gl.constexpr = FIRST if FIRST % 2 else min(FIRST + 2, STRIPS)
    return load_strips(cache, found, FIRST, STOP, CACHE, CONFIG)


@gluon.jit
def _strips_of(half: gl.shared_memory_descriptor, stage: gl.tensor) -> gl.tuple:
    strips: gl.tuple = ()
    for i in gl.static_range(LOWER_STRIPS):
        strips += (half.index(stage).slice(i * 64, 64, dim=1),)
    return strips


@gluon.jit
def _prefetch_tile(
    cache: gl.tuple, found: gl.tuple, CACHE: gl.constexpr, LAYOUT: gl.constexpr
) -> None:
    """The registers hold too few keys in flight to cover the latency of the GPU's memory."""
    block, token = found[0][:, None], found[1][:, None]
    _prefetch(codes_at(cache, block, token, CACHE), found[0], CACHE.codes.token, 8, LAYOUT)
    if CACHE.group == 64:
        _prefetch(scales_at(cache, block, token, CACHE), found[0], 8, 4, LAYOUT)


@gluon.jit
def _prefetch(
    start: gl.tensor,
    block: gl.tensor,
    COUNT: gl.constexpr,
    PLACES: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    """Asks the L2 cache for `COUNT` elements of each key that exists, at evenly spaced places."""
    LANES: gl.constexpr = LAYOUT.threads_per_warp[1]
    ONE_EACH: gl.constexpr = gl.BlockedLayout(
        [1, 1], [32 // LANES, LANES], [LAYOUT.warps_per_cta[0], 1], [1, 0]
    )
    start = gl.convert_layout(start, ONE_EACH, assert_trivial=True)
    block = gl.convert_layout(block[:, None], ONE_EACH, assert_trivial=True)
    for first in gl.static_range(0, PLACES, LANES):
        offset = (first + axes(64, LANES, ONE_EACH)[1]) * (COUNT - 1) // (PLACES - 1)
        gl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ge.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
            "=r,l,r", [start + offset, block], gl.int32, is_pure=False, pack=1,
        )  # fmt: skip
