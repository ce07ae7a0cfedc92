"""The kernel that copies tokens into a cache. Its layout is data: two tables of offsets."""

from functools import partial

import triton.language as tl

from mqa_kernels.device_code.jit import kernel
from mqa_kernels.device_code.overlap import wait_for_inputs


@partial(kernel, unaligned=["source", "slots", "target"])
def scatter_kernel(
    source: tl.tensor,  # [tokens, width]
    slots: tl.tensor,  # [tokens]
    tokens: tl.int64,
    width: tl.int64,
    target: tl.tensor,  # [num_blocks, ...], of the source's dtype
    block_stride: tl.int64,
    num_blocks: tl.int64,
    block_size: tl.int64,
    token_offsets: tl.tensor,  # int32 [block_size]
    element_offsets: tl.tensor,  # int32 [width]
    CONFIG: tl.constexpr,
) -> None:
    wait_for_inputs(True)
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(width, CONFIG.elements)
    token = program // tiles * CONFIG.tokens + tl.arange(0, CONFIG.tokens)[:, None]
    element = program % tiles * CONFIG.elements + tl.arange(0, CONFIG.elements)[None, :]
    slot = tl.load(slots + token, token < tokens, other=-1).to(tl.int64)
    block = slot // block_size
    is_live, is_inside = (slot >= 0) & (block < num_blocks), element < width

    place = block * block_stride + tl.load(token_offsets + slot % block_size, is_live, other=0)
    place = place + tl.load(element_offsets + element, is_inside, other=0)
    values = tl.load(source + token * width + element, is_live & is_inside)
    tl.store(target + place, values, is_live & is_inside)
