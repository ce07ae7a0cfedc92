"""Tokens that are already quantised land where the float writers would put them."""

import math
from dataclasses import replace

import pytest
import torch

from mqa_kernels import Device, IndexLayout, KVLayout, LatentLayout
from mqa_kernels.conformance.attention.variants import KVWriteVariant
from mqa_kernels.conformance.indexer.variants import IndexWriteVariant
from mqa_kernels.conformance.latent.writes import LatentWriteVariant
from mqa_kernels.conformance.placement import apart
from mqa_kernels.conformance.samples import Rng
from mqa_kernels.conformance.writes import blocks_and_slots, expect_same_bytes
from mqa_kernels.planning.slots import DeviceSlots
from mqa_kernels.quantized.parts import parts_for
from mqa_kernels.quantized.write import write_quantized
from tests.support import FN, FNUZ


def kv(**options):
    return KVWriteVariant(layout=KVLayout(kv_heads=2, head_dim=48, block_size=32, **options))


VARIANTS = [
    IndexWriteVariant(layout=IndexLayout(head_dim=48, block_size=1), key_scales="exact"),
    IndexWriteVariant(layout=IndexLayout(format="fp8_e4m3fnuz", block_size=32, shuffled=True)),
    IndexWriteVariant(layout=IndexLayout(format="mxfp4", head_dim=96, block_size=7)),
    IndexWriteVariant(layout=IndexLayout(format="mxfp4", shuffled=True)),
    kv(dtype=FN),
    kv(dtype=FNUZ, order="shuffled", token_scales=True),
    kv(dtype=FN, order="shuffled_keys"),
    *(
        LatentWriteVariant(layout=LatentLayout(format=format, block_size=5))
        for format in ("fp8_e4m3fn", "fp8_656", "fp8_584", "fp8_544_fnuz")
    ),
]


def quantized(variant, tokens):
    """In a plain cache with one token to a block, a block is that token's tensors end to end."""
    plain = {
        name: x
        for name, x in (("shuffled", False), ("order", "plain"))
        if name in vars(variant.layout)
    }
    layout, count = replace(variant.layout, block_size=1, **plain), len(tokens[0])
    blocks = torch.zeros(count, layout.block_bytes, dtype=torch.uint8)
    variant.write(
        variant.cache_kind.from_blocks(layout, blocks), torch.arange(count), "torch", *tokens
    )
    parts = parts_for(layout)
    sizes = [math.prod(part.shape) * part.dtype.itemsize for part in parts.values()]
    pieces = blocks[:, : sum(sizes)].split(sizes, dim=1)
    return {
        name: piece.view(part.dtype).view(count, *part.shape)
        for (name, part), piece in zip(parts.items(), pieces, strict=True)
    }


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_it_stores_the_bytes_of_the_float_writer(target, variant):
    blocks, slots = blocks_and_slots(variant, rng := Rng())
    tokens, cpu = variant.tokens(len(slots), rng), torch.device("cpu")
    right = apart(variant.cache_kind.from_blocks(variant.layout, blocks), cpu)
    variant.write(right, slots, "torch", *tokens)
    cache = variant.place(blocks, Device.of(target.device))
    tensors = {name: x.to(target.device) for name, x in quantized(variant, tokens).items()}
    write_quantized(cache, tensors, slots, backend=target.backend)
    expect_same_bytes(apart(cache, cpu), right)


def test_a_slot_outside_the_cache_is_skipped(kernel_target):
    variant, device = VARIANTS[1], kernel_target.device
    pool = torch.zeros(3, variant.layout.block_bytes, dtype=torch.uint8, device=device)
    cache = variant.cache_kind.from_blocks(variant.layout, pool[1:2])
    tensors = {n: x.to(device) for n, x in quantized(variant, variant.tokens(3, Rng())).items()}
    slots = DeviceSlots(torch.tensor([32, -2, 2**40], device=device))
    write_quantized(cache, tensors, slots, backend=kernel_target.backend)
    assert not pool.any()
