"""The first and the last kernel of a graph. They beat a graph's own copy nodes by about 10 µs."""

from functools import partial

import triton
import triton.language as tl

from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs


@partial(kernel, unaligned=["slots"])
def copy_in_kernel(
    inputs: tl.tensor,  # int32, on the device
    control: tl.tensor,  # int32, pinned: the layer's first block and first slot, then checked data
    control_quads: tl.int32,  # in units of four words
    shared: tl.tensor,  # int32, pinned: the rest of the inputs, at their own offsets
    input_quads: tl.int32,
    layer_tables: tl.tensor,
    tables: tl.tensor,
    entries: tl.int32,
    layer_slots: tl.tensor,
    slots: tl.tensor,
    tokens: tl.int32,
    TILE: tl.constexpr,
) -> None:
    """Brings the inputs, and moves the block ids and the slots to the layer."""
    wait_for_inputs(True)
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    is_control, is_input = index < control_quads * 4, index < input_quads * 4
    # All loads come before any store: each crosses the bus, and so they wait together.
    words = tl.load(control + index, is_control, other=0)
    words |= tl.load(shared + index, is_input & ~is_control, other=0)
    is_shifting = tl.program_id(0) * TILE < tl.maximum(entries, tokens)
    first_block = tl.load(control, is_shifting, other=0)
    first_slot = tl.load(control + 1, is_shifting, other=0)
    blocks, slot = tl.load(tables + index, index < entries), tl.load(slots + index, index < tokens)
    tl.store(inputs + index, words, is_input)
    tl.store(layer_tables + index, blocks + first_block, index < entries)
    tl.store(layer_slots + index, tl.where(slot < 0, slot, slot + first_slot), index < tokens)


@partial(kernel, unaligned=["nan_counts", "shared_nans", "control_nans", "done", "sequence"])
def copy_out_kernel(
    shared: tl.tensor,  # int32, pinned
    first: tl.tensor,  # Up to three results, as int32, each with its offset in `shared`.
    first_at: tl.int32,
    first_words: tl.int32,
    second: tl.tensor,
    second_at: tl.int32,
    second_words: tl.int32,
    third: tl.tensor,
    third_at: tl.int32,
    third_words: tl.int32,
    nan_counts: tl.tensor,
    counters: tl.int32,
    shared_nans: tl.tensor,  # Both get the sum of `nan_counts`.
    control_nans: tl.tensor,
    done: tl.tensor,  # Gets `sequence`, once all else has reached the host.
    sequence: tl.tensor,
    finished: tl.tensor,  # Counts the programs. It is 0 between launches.
    TILE: tl.constexpr,
) -> None:
    wait_for_inputs(False)
    index, number = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.load(sequence)
    _copy(shared + first_at, first, index, first_words)
    _copy(shared + second_at, second, index, second_words)
    _copy(shared + third_at, third, index, third_words)
    if tl.program_id(0) == 0:
        sums = tl.zeros([TILE], tl.int32)
        for base in range(0, counters, TILE):
            sums += tl.load(nan_counts + base + index, base + index < counters, other=0)
        tl.store(shared_nans, tl.sum(sums))
        tl.store(control_nans, tl.sum(sums))
    tl.debug_barrier()
    if tl.atomic_add(finished, 1, sem="acq_rel", scope="sys") == tl.num_programs(0) - 1:
        tl.store(finished, 0)
        tl.store(done, number)


@triton.jit
def _copy(target: tl.tensor, source: tl.tensor, index: tl.tensor, words: tl.tensor) -> None:
    tl.store(target + index, tl.load(source + index, index < words), index < words)
