"""On Hopper, the warpgroup that claims a program's tasks and loads their keys and values."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from mqa_kernels.attention.device_code.hopper_ring import (
    SCALAR,
    await_room,
    barrier,
    describe_task,
    post_task,
    signal,
    stage_of,
)
from mqa_kernels.attention.device_code.scores import is_used, place_queries
from mqa_kernels.attention.device_code.tiles import as_operand, key_offset, value_offset
from mqa_kernels.device_code.gluon_paging import axes

# Renamed after Triton 3.6.
copy_async = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)

PART = gl.constexpr(64)
"""A tile is loaded in parts of this many keys, which usually lie in one block."""
BAND = gl.constexpr(32)
"""Lines of a tile that the loader's registers hold."""
IN_BAND = gl.constexpr(gl.BlockedLayout([1, 2], [4, 8], [1, 4], [1, 0]))


@gluon.jit
def load_tasks(
    rings: gl.tuple,
    work: gl.tuple,
    claims: gl.tensor,
    q: gl.tensor,
    cache: gl.tuple,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """A program's first task has its own number. A task with no rows stops the consumers."""
    task_ring, ring = rings
    task_turn, turn = gl.to_tensor(0), gl.to_tensor(0)
    post_task(task_ring, task_turn, gl.program_id(0))
    rows, split = describe_task(work, gl.program_id(0), LAYOUT)
    while rows[1] > 0:
        _prefetch_queries(q, rows, split[1], LAYOUT, CONFIG)
        for tile in range(split[2], split[3]):
            first = tile * CONFIG.tile
            if LAYOUT.fp8 is None:
                _copy_tile(ring, turn, cache, split, first, LAYOUT, CONFIG)
            else:
                _convert_tile(ring, turn, cache, split, first, LAYOUT, CONFIG)
            if not (is_used(first, rows) & is_used(first + CONFIG.tile - 1, rows)):
                _zero_unused(stage_of(ring.v, turn), first, rows, LAYOUT)
            signal(ring.filled, turn)
            turn += 1

        task = gl.num_programs(0)
        if task < work[1]:
            task += gl.atomic_add(claims, 1, sem="relaxed")
        task_turn += 1
        post_task(task_ring, task_turn, task)
        rows, split = describe_task(work, task, LAYOUT)
    _await_copies()


@gluon.jit
def _copy_tile(
    ring: gl.tuple,
    turn: gl.tensor,
    cache: gl.tuple,
    split: gl.tuple,
    first: gl.tensor,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """16-bit tiles pass through no register, so every stage can be in flight."""
    await_room(ring, turn)
    for i in gl.static_range(CONFIG.tile // PART):
        keys, values = _part_in_cache(cache, split, first + i * PART, LAYOUT, CONFIG)
        key_part, value_part = _part_in_ring(ring, turn, i * PART, LAYOUT)
        copy_async(key_part, keys)
        copy_async(value_part, values)
    # This holds the barrier back until the thread's copies have landed.
    async_copy.mbarrier_arrive(stage_of(ring.filled, turn))


@gluon.jit
def _convert_tile(
    ring: gl.tuple,
    turn: gl.tensor,
    cache: gl.tuple,
    split: gl.tuple,
    first: gl.tensor,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """An FP8 tile is loaded whole while the loader waits for its stage."""
    parts: gl.tuple = ()
    for i in gl.static_range(CONFIG.tile // PART):
        keys_at, values_at = _part_in_cache(cache, split, first + i * PART, LAYOUT, CONFIG)
        parts += ((gl.load(keys_at), gl.load(values_at)),)
    await_room(ring, turn)
    for i in gl.static_range(len(parts)):
        key_part, value_part = _part_in_ring(ring, turn, i * PART, LAYOUT)
        key_part.store(as_operand(parts[i][0], LAYOUT, CONFIG))
        value_part.store(as_operand(parts[i][1], LAYOUT, CONFIG))


@gluon.jit
def _zero_unused(
    values: gl.shared_memory_descriptor, first: gl.tensor, rows: gl.tuple, LAYOUT: gl.constexpr
) -> None:
    """The copies cannot be masked instead: 16 bytes of shuffled values belong to eight keys."""
    _await_copies()
    barrier()
    line, column = axes(BAND, values.shape[1], IN_BAND)
    for i in gl.static_range(values.shape[0] // BAND):
        band = values.slice(i * BAND, BAND)
        key = i * BAND + line if LAYOUT.order == "plain" else column
        band.store(gl.where(is_used(first + key, rows), band.load(IN_BAND), 0.0))


@gluon.jit
def _await_copies() -> None:
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _part_in_ring(
    ring: gl.tuple, turn: gl.tensor, FIRST: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    keys, values = stage_of(ring.k, turn), stage_of(ring.v, turn)
    return keys.slice(FIRST, PART), values.slice(FIRST, PART, 0 if LAYOUT.order == "plain" else 1)


@gluon.jit
def _part_in_cache(
    cache: gl.tuple, split: gl.tuple, first: gl.tensor, LAYOUT: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    table, head = split[0], split[1]
    key, dim = axes(PART, LAYOUT.head_dim, CONFIG.layouts.keys)
    block, start, token = _locate(table, first, key, LAYOUT.block_size)
    base = cache.k + block * CONFIG.key_stride + key_offset(LAYOUT, head, start, 0)
    keys = _in_packs(base, key_offset(LAYOUT, 0, token, dim), LAYOUT.pack)
    if LAYOUT.order == "plain":
        key, dim = axes(PART, LAYOUT.head_dim, CONFIG.layouts.values)
    else:
        dim, key = axes(LAYOUT.head_dim, PART, CONFIG.layouts.values)
    block, start, token = _locate(table, first, key, LAYOUT.block_size)
    base = cache.v + block * CONFIG.value_stride + value_offset(LAYOUT, head, start, 0)
    return keys, _in_packs(base, value_offset(LAYOUT, 0, token, dim), LAYOUT.pack)


@gluon.jit
def _locate(table: gl.tensor, first: gl.tensor, key: gl.tensor, SIZE: gl.constexpr) -> gl.tuple:
    """The block of a part's keys, and their places there: a number for all, plus one for each."""
    if SIZE % PART == 0:
        entry, start, token = first // SIZE, first % SIZE, key
    elif PART % SIZE == 0:
        entry, start, token = first // SIZE + key // SIZE, first * 0, key % SIZE
    else:
        entry, start, token = (first + key) // SIZE, first * 0, (first + key) % SIZE
    return gl.load(table + entry).to(gl.int64), start, token


@gluon.jit
def _in_packs(base: gl.tensor, offsets: gl.tensor, PACK: gl.constexpr) -> gl.tensor:
    return gl.max_contiguous(gl.multiple_of(base + offsets, [1, 16]), [1, PACK])


@gluon.jit
def _prefetch_queries(
    q: gl.tensor, rows: gl.tuple, kv_head: gl.tensor, LAYOUT: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """The loader runs ahead, so they reach the L2 cache before the consumers load them."""
    query = gl.arange(0, 128 * ((CONFIG.queries + 127) // 128), SCALAR)
    row, head, _, live = place_queries(query, rows, kv_head, LAYOUT, CONFIG)
    start = q + (rows[0] + row).to(gl.int64) * CONFIG.q_stride + head * LAYOUT.head_dim
    for i in gl.static_range(LAYOUT.head_dim // 64):
        gl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
            "=r,l,r", [start + i * 64, live.to(gl.int32)], gl.int32, is_pure=False, pack=1,
        )  # fmt: skip
