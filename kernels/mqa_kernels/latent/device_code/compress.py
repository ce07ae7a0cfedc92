"""The compressor's two kernels: the first pools, and the second stores entries and state.

They are two because a long prefill overwrites the rows of a ring that its first entry pools.
"""

from functools import partial
from typing import Any, NamedTuple

import triton
import triton.language as tl

from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs
from mqa_kernels.indexer.device_code.write import store_keys
from mqa_kernels.latent.device_code.transform import joined, transformed
from mqa_kernels.latent.device_code.vectors import at, store_vectors

_PER_TOKEN = ["slots", "state_slots", "positions"]


class Tokens(NamedTuple):
    count: Any
    num_states: Any
    state_slots: Any
    state_stride: Any
    positions: Any
    position_stride: Any
    position_offset: Any


@partial(kernel, unaligned=_PER_TOKEN)
def pool_kernel(
    tokens: tl.int64,
    num_states: tl.int64,
    state_slots: tl.tensor,
    state_stride: tl.int64,
    positions: tl.tensor,
    position_stride: tl.int64,
    position_offset: tl.int64,
    step: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    """A program pools some columns of each entry that a tile of tokens completes."""
    SLICES: tl.constexpr = CONFIG.head_dim // CONFIG.columns
    TILE: tl.constexpr = CONFIG.tile
    wait_for_inputs(True)
    batch = Tokens(
        tokens, num_states, state_slots, state_stride, positions, position_stride, position_offset
    )
    first, member = (tl.program_id(0) // SLICES).to(tl.int64) * TILE, tl.arange(0, TILE)
    dim = tl.program_id(0) % SLICES * CONFIG.columns + tl.arange(0, CONFIG.columns)[None, :]
    _, position = _locate(batch, first + member)
    pending = tl.where(_completes_entry(position, CONFIG), member, TILE)
    current = tl.min(pending)
    while current < TILE:
        _pool(batch, step, first + current, dim, CONFIG)
        current = tl.min(tl.where(pending > current, pending, TILE))


@triton.jit
def _pool(
    batch: tl.tuple, step: tl.tuple, token: tl.tensor, dim: tl.tensor, CONFIG: tl.constexpr
) -> None:
    state, position = _locate(batch, token)
    member = tl.arange(0, CONFIG.span)[:, None]
    # Of two groups, the earlier gives its first `head_dim` columns and the later its last.
    column = member // CONFIG.ratio * CONFIG.head_dim + dim
    row, earlier = token + member - (CONFIG.span - 1), position + member - (CONFIG.span - 1)
    is_new = (earlier >= 0) & _is_token(batch, row, state, earlier)
    is_old = (earlier >= 0) & ~is_new

    kv, gates = _load_new(step, row, member % CONFIG.ratio, column, is_new)
    place = state, earlier % CONFIG.ring_length
    kv += tl.load(at(step.kv_state, place) + column, is_old, other=0.0)
    gates += tl.load(at(step.gate_state, place) + column, is_old, other=0.0)
    gates = tl.where(earlier >= 0, gates, -float("inf"))
    weights = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
    pooled = tl.sum(weights * kv, 0, keep_dims=True) / tl.sum(weights, 0, keep_dims=True)
    tl.store(step.pooled + token * CONFIG.head_dim + dim, pooled)


@partial(kernel, unaligned=_PER_TOKEN)
def store_entry_kernel(
    tokens: tl.int64,
    num_states: tl.int64,
    state_slots: tl.tensor,
    state_stride: tl.int64,
    positions: tl.tensor,
    position_stride: tl.int64,
    position_offset: tl.int64,
    step: tl.tuple,
    CONFIG: tl.constexpr,
    slots: tl.tensor,
    capacity: tl.int64,
    transform: tl.tuple,
    TRANSFORM: tl.constexpr,
    target: tl.tuple,
    TARGET: tl.constexpr,
    INDEX_LAYOUT: tl.constexpr,  # None unless the target is an index cache.
) -> None:
    """A program takes one token."""
    NOPE_DIM: tl.constexpr = CONFIG.head_dim - 64
    wait_for_inputs(True)
    batch = Tokens(
        tokens, num_states, state_slots, state_stride, positions, position_stride, position_offset
    )
    token = tl.program_id(0).to(tl.int64)
    state, position = _locate(batch, token)
    slot = tl.load(slots + token).to(tl.int64)

    if (position >= 0) & ~_is_token(batch, token + CONFIG.kept, state, position + CONFIG.kept):
        column = tl.arange(0, CONFIG.span // CONFIG.ratio * CONFIG.head_dim)
        kv, gates = _load_new(
            step, token, position % CONFIG.ratio, column, tl.full([1], 1, tl.int1)
        )
        place = state, position % CONFIG.ring_length
        tl.store(at(step.kv_state, place) + column, kv)
        tl.store(at(step.gate_state, place) + column, gates)

    if _completes_entry(position, CONFIG) & (slot >= 0) & (slot < capacity):
        pooled = step.pooled + token * CONFIG.head_dim
        dim = tl.arange(0, CONFIG.padded_nope_dim)[None, :]
        nope = tl.load(pooled + dim, dim < NOPE_DIM, other=0.0)
        rope = tl.load(pooled + NOPE_DIM + tl.arange(0, 64)[None, :])
        first = tl.full([1, 1], position - (CONFIG.ratio - 1), tl.int64)
        entry = tl.full([1, 1], slot, tl.int64)
        nope, rope = transformed(nope, rope, first, transform, TRANSFORM, NOPE_DIM)
        if INDEX_LAYOUT is None:
            home = entry // TARGET.inner, entry % TARGET.inner
            store_vectors(target, home, entry >= 0, nope, rope, TARGET)
        else:
            store_keys(target[0], target[1], entry, joined(nope, rope), INDEX_LAYOUT, TARGET)


@triton.jit
def _locate(batch: tl.tuple, token: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A token's state slot and position. Padding, or a token that does not exist, is at -1."""
    exists = (token >= 0) & (token < batch.count)
    state = tl.load(batch.state_slots + token * batch.state_stride, exists, other=-1).to(tl.int64)
    position = tl.load(batch.positions + token * batch.position_stride, exists, other=0)
    has_state = (state >= 0) & (state < batch.num_states)
    return state, tl.where(has_state, position + batch.position_offset, -1)


@triton.jit
def _is_token(
    batch: tl.tuple, token: tl.tensor, state: tl.tensor, position: tl.tensor
) -> tl.tensor:
    own_state, own_position = _locate(batch, token)
    return (own_state == state) & (own_position == position)


@triton.jit
def _completes_entry(position: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return (position >= 0) & (position % CONFIG.ratio == CONFIG.ratio - 1)


@triton.jit
def _load_new(
    step: tl.tuple, token: tl.tensor, ape_row: tl.tensor, column: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Zeros where `live` is false."""
    kv = tl.load(step.kv.data + token * step.kv.outer + column, live, other=0.0)
    gates = tl.load(step.gates.data + token * step.gates.outer + column, live, other=0.0)
    gates = gates.to(tl.float32)
    if step.ape is not None:
        ape = tl.load(step.ape.data + ape_row * step.ape.outer + column, live, other=0.0)
        gates += ape.to(tl.float32)
    return kv.to(tl.float32), gates
