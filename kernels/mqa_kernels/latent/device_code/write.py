"""The kernel that transforms vectors and stores them, in a latent cache or in a tensor."""

from functools import partial

import triton
import triton.language as tl

from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs
from mqa_kernels.latent.device_code.transform import transformed
from mqa_kernels.latent.device_code.vectors import load_vectors, store_vectors


@partial(kernel, unaligned=["slots", "positions"])
def move_kernel(
    tokens: tl.int64,
    slots: tl.tensor,  # [tokens], or None
    capacity: tl.int64,
    positions: tl.tensor,  # [tokens], or None
    position_stride: tl.int64,
    position_offset: tl.int64,
    transform: tl.tuple,
    TRANSFORM: tl.constexpr,
    source: tl.tuple,
    target: tl.tuple,
    MOVE: tl.constexpr,
    second_source: tl.tuple,  # The second move may be None. It has the later programs.
    second_target: tl.tuple,
    SECOND_MOVE: tl.constexpr,
) -> None:
    wait_for_inputs(True)
    program = tl.program_id(0).to(tl.int64)
    first_programs = tl.cdiv(tokens * MOVE.source.inner, MOVE.tile)
    if program < first_programs:
        _move(
            program, tokens, slots, capacity, positions, position_stride, position_offset,
            transform, TRANSFORM, source, target, MOVE,
        )  # fmt: skip
    elif SECOND_MOVE is not None:
        _move(
            program - first_programs, tokens, slots, capacity, positions, position_stride,
            position_offset, transform, TRANSFORM, second_source, second_target, SECOND_MOVE,
        )  # fmt: skip


@triton.jit
def _move(
    program: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    capacity: tl.tensor,
    positions: tl.tensor,
    position_stride: tl.tensor,
    position_offset: tl.tensor,
    transform: tl.tuple,
    TRANSFORM: tl.constexpr,
    source: tl.tuple,
    target: tl.tuple,
    MOVE: tl.constexpr,
) -> None:
    SOURCE: tl.constexpr = MOVE.source
    TARGET: tl.constexpr = MOVE.target
    vector = program * MOVE.tile + tl.arange(0, MOVE.tile)[:, None]
    token, head = vector // SOURCE.inner, vector % SOURCE.inner
    exists, place = token < tokens, (token, head)
    # No load depends on the slot, so that all are in flight at once.
    nope, rope = load_vectors(source, place, exists, SOURCE)
    live = exists
    if MOVE.placing != "always":
        slot = tl.load(slots + token, exists, other=-1).to(tl.int64)
        live = slot >= 0
        if MOVE.placing == "at_slot":
            live, place = live & (slot < capacity), (slot // TARGET.inner, slot % TARGET.inner)
    if positions is None:
        nope, rope = transformed(nope, rope, None, transform, TRANSFORM, SOURCE.nope_dim)
    else:
        position = tl.load(positions + token * position_stride, exists, other=0) + position_offset
        nope, rope = transformed(nope, rope, position, transform, TRANSFORM, SOURCE.nope_dim)
    if MOVE.placing != "at_slot":
        tl.debug_barrier()  # In place, one warp may store an element that another also loads.
    store_vectors(target, place, live, nope, rope, TARGET)
