"""Loading keys and values in Gluon, and making operands of them.

The second product sums over keys, in the order that suits the loaded values. So the first takes its
keys in that order too, and its scores become an operand without changing lanes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mqa_kernels.attention.device_code.scores import is_used
from mqa_kernels.attention.device_code.tiles import (
    as_operand,
    key_offset,
    scale_offset,
    value_offset,
)
from mqa_kernels.device_code.gluon_paging import axes, find_blocks, find_tokens
from mqa_kernels.device_code.gluon_words import (
    load_words,
    operand_order,
    run_start,
    stored_order,
    unpack,
)


@gluon.jit
def score_keys(CONFIG: gl.constexpr) -> gl.tensor:
    """The key of the tile in each column of the scores."""
    column = gl.arange(0, CONFIG.tile, gl.SliceLayout(0, CONFIG.layouts.product))
    return stored_order(column, CONFIG.layouts.tokens)


@gluon.jit
def find_tile(
    table: gl.tensor, tile: gl.tensor, LAYOUT: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """A tile, and the blocks of its keys, its values and their scales."""
    return (
        tile,
        find_blocks(table, tile, _key_axes(LAYOUT, CONFIG)[0], LAYOUT, CONFIG),
        find_blocks(table, tile, _value_axes(LAYOUT, CONFIG)[0], LAYOUT, CONFIG),
        find_blocks(table, tile, score_keys(CONFIG), LAYOUT, CONFIG),
    )


@gluon.jit
def load_keys(
    cache: gl.tuple, found: gl.tuple, head: gl.tensor, LAYOUT: gl.constexpr, CONFIG: gl.constexpr
) -> tuple[gl.tensor, gl.tuple]:
    """The keys' words, and any scales of the keys and of the values."""
    tile, block, _, scale_block = found
    LAYOUTS: gl.constexpr = CONFIG.layouts
    key, word = _key_axes(LAYOUT, CONFIG)
    first, token = find_tokens(tile, key, LAYOUT, CONFIG)
    pool = cache.k + key_offset(LAYOUT, head, first, 0)
    offsets = key_offset(LAYOUT, 0, token, run_start(word, LAYOUTS.dims))
    keys = load_words(pool, block, CONFIG.key_stride, offsets, word, LAYOUTS.dims, LAYOUTS.arch)
    scales: gl.tuple = ()
    if LAYOUT.token_scales:
        scale_token = first + find_tokens(tile, score_keys(CONFIG), LAYOUT, CONFIG)[1]
        at, scale_block = scale_offset(LAYOUT, head, scale_token), scale_block.to(gl.int64)
        scales = (
            gl.load(cache.k_scales + scale_block * CONFIG.key_scale_stride + at),
            gl.load(cache.v_scales + scale_block * CONFIG.value_scale_stride + at),
        )
    return keys, scales


@gluon.jit
def load_values(
    cache: gl.tuple, found: gl.tuple, head: gl.tensor, LAYOUT: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    """The values' words."""
    tile, _, block, _ = found
    LAYOUTS: gl.constexpr = CONFIG.layouts
    ORDER: gl.constexpr = LAYOUTS.dims if LAYOUT.order == "plain" else LAYOUTS.tokens
    key, dim, word = _value_axes(LAYOUT, CONFIG)
    first, token = find_tokens(tile, key, LAYOUT, CONFIG)
    # The rounding changes nothing, but shows Triton 3.6 that the loads are aligned.
    pool = cache.v + value_offset(LAYOUT, head, first, 0) // LAYOUT.pack * LAYOUT.pack
    offsets = value_offset(LAYOUT, 0, token, dim)
    return load_words(pool, block, CONFIG.value_stride, offsets, word, ORDER, LAYOUTS.arch)


@gluon.jit
def zero_unused(
    values: gl.tensor, tile: gl.tensor, rows: gl.tuple, LAYOUT: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    key, _, word = _value_axes(LAYOUT, CONFIG)
    position = tile * CONFIG.tile + key
    if LAYOUT.order == "plain":
        kept = gl.where(is_used(position, rows), -1, 0)
    else:
        TOKENS: gl.constexpr = LAYOUT.pack // 4
        BITS: gl.constexpr = 32 // TOKENS
        position += word % CONFIG.layouts.tokens.words * TOKENS
        kept = word * 0
        for i in gl.static_range(TOKENS):
            kept |= gl.where(is_used(position + i, rows), (1 << BITS) - 1, 0) << i * BITS
    return values & kept


@gluon.jit
def key_operand(
    words: gl.tensor, cache: gl.tuple, LAYOUT: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    """`[head_dim, tile]`"""
    keys = operand_order(unpack(words.T, cache.k.dtype.element_ty), CONFIG.layouts.dims).T
    keys = gl.convert_layout(keys, CONFIG.layouts.right, assert_trivial=True)
    return as_operand(keys, LAYOUT, CONFIG)


@gluon.jit
def value_operand(
    words: gl.tensor, cache: gl.tuple, LAYOUT: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    """`[tile, head_dim]`. Plain values alone change lanes, through shared memory."""
    PLAIN: gl.constexpr = LAYOUT.order == "plain"
    if PLAIN:
        values = unpack(words, cache.v.dtype.element_ty).T
    else:
        values = unpack(words.T, cache.v.dtype.element_ty)
    values = operand_order(values, CONFIG.layouts.tokens).T
    values = gl.convert_layout(values, CONFIG.layouts.right, assert_trivial=not PLAIN)
    return as_operand(values, LAYOUT, CONFIG)


@gluon.jit
def _key_axes(LAYOUT: gl.constexpr, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Each loaded word's key, and its number there."""
    word, column = axes(LAYOUT.head_dim * 4 // LAYOUT.pack, CONFIG.tile, CONFIG.layouts.key_words)
    return stored_order(column, CONFIG.layouts.tokens), word


@gluon.jit
def _value_axes(LAYOUT: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """The key and the dim at which each loaded word's run starts, and the word's number."""
    LAYOUTS: gl.constexpr = CONFIG.layouts
    if LAYOUT.order == "plain":
        key, word = axes(CONFIG.tile, LAYOUT.head_dim * 4 // LAYOUT.pack, LAYOUTS.value_words)
        dim = run_start(word, LAYOUTS.dims)
    else:
        word, dim = axes(CONFIG.tile * 4 // LAYOUT.pack, LAYOUT.head_dim, LAYOUTS.value_words)
        key = run_start(word, LAYOUTS.tokens)
    return key, dim, word
