"""The self-checks of V4's rotations and compressor.

Their sums round differently on each device, so no bytes are compared. A stored vector must be as
close to the reference as its format allows.
"""

from dataclasses import dataclass
from typing import Any

import torch

import mqa_kernels as mqa
from mqa_kernels import Backend, Device, IndexLayout, LatentLayout, RMSNorm, Rotation
from mqa_kernels.conformance.compare import Accuracy, expect_equal, expect_within
from mqa_kernels.conformance.indexer.variants import INDEX_CACHE, IndexWriteVariant
from mqa_kernels.conformance.latent.variants import LATENT_CACHE
from mqa_kernels.conformance.latent.writes import LatentWriteVariant
from mqa_kernels.conformance.placement import apart
from mqa_kernels.conformance.results import Check
from mqa_kernels.conformance.samples import Rng
from mqa_kernels.conformance.variants import Variant
from mqa_kernels.indexer.write import KeyScales

ARITHMETIC_ERROR = 1e-5
FREQUENCIES = 10_000 ** (-torch.arange(32) / 32)


@dataclass(frozen=True, kw_only=True)
class RotateVariant(Variant):
    """A V4 layer's rotations: of its queries, its indexer's queries, its keys and its output."""

    label, cache_kind = "write", LATENT_CACHE
    layout: LatentLayout
    rotated_heads: int
    inputs: torch.dtype = torch.bfloat16


@dataclass(frozen=True, kw_only=True)
class CompressVariant(Variant):
    label, cache_kind = "write", LATENT_CACHE
    compress_ratio: int
    inputs: torch.dtype = torch.bfloat16
    ape: bool = False
    speculative_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class IndexCompressVariant(CompressVariant):
    cache_kind = INDEX_CACHE
    hadamard: bool = False
    key_scales: KeyScales = "pow2"


def expect_close(
    what: str, actual: torch.Tensor, expected: torch.Tensor, rounding: float
) -> Accuracy:
    """Errors are shares of each vector's largest element."""
    errors = (actual.cpu().double() - expected).abs() / expected.abs().amax(dim=-1, keepdim=True)
    return expect_within(what, errors, rounding + ARITHMETIC_ERROR)


def expect_stored(what: str, cache: Any, slots: torch.Tensor, expected: torch.Tensor) -> Accuracy:
    """The cache was full of NaN, and must still be so in its other slots."""
    kind = IndexWriteVariant if isinstance(cache.layout, IndexLayout) else LatentWriteVariant
    writes, cache = kind(layout=cache.layout), apart(cache, torch.device("cpu"))
    every = torch.arange(cache.num_slots)
    (stored,) = writes.read(cache, every)
    expect_equal(f"slots with {what}", ~stored.isnan().any(dim=1), torch.isin(every, slots))
    return expect_close(what, stored[slots], expected, writes.rounding_error())


def nan_cache(variant: Variant, count: int, device: Device) -> Any:
    blocks = variant.cache_kind.nan_blocks(variant.layout, count // variant.layout.block_size + 2)
    return variant.place(blocks, device)


def rotate_check(variant: RotateVariant, device: Device) -> Check:
    rng, on_device, rounding = Rng(), device.torch_device, torch.finfo(variant.inputs).eps / 2
    positions, slots = (
        torch.tensor([0, 1, 77, 4099, 1_000_003]).int(),
        torch.tensor([3, 0, 4, 1, 5]),
    )
    x = rng.normal(len(slots), variant.rotated_heads, variant.layout.head_dim).to(variant.inputs)
    weight, host = rng.uniform(variant.layout.head_dim) + 0.5, Rotation(positions, FREQUENCIES)

    def check(backend: Backend) -> Accuracy:
        rotation = Rotation(positions.to(on_device), FREQUENCIES.to(on_device))
        for what, given, options in (
            ("queries", x, {"norm": RMSNorm()}),
            ("the indexer's queries", x[..., :128].contiguous(), {}),
            ("the output", x, {"inverse": True}),
        ):
            steps: Any = options
            copy = given.to(on_device, copy=True)
            out = copy if "inverse" in steps else None
            actual = mqa.rotate(copy, rotation, **steps, out=out, backend=backend)
            expect_close(what, actual, mqa.reference_rotate(given, host, **steps), rounding)
        cache, keys = nan_cache(variant, len(slots), device), x[:, 0].contiguous()
        norm = RMSNorm(weight.to(on_device))
        mqa.write_latent(
            cache, keys.to(on_device), slots, norm=norm, rotation=rotation, backend=backend
        )
        expected = mqa.reference_rotate(keys, host, norm=RMSNorm(weight))
        return expect_stored("keys", cache, slots, expected)

    return check


def compress_check(variant: CompressVariant, device: Device) -> Check:
    """Two sequences take two steps, of which the second pools from the state and the new tokens."""
    rng, on_device, ratio = Rng(), device.torch_device, variant.compress_ratio
    head_dim, spare = variant.layout.head_dim, variant.speculative_tokens
    length, width = mqa.CompressorState.ring_shape(ratio, head_dim, spare)
    count = 3 if ratio == 4 else 2
    kv, gates = rng.normal(2, 2, count * ratio, width).to(variant.inputs)
    weight, ape = rng.uniform(head_dim) + 0.5, rng.normal(ratio, width) if variant.ape else None
    positions, options = torch.arange(count * ratio), _compress_options(variant)
    expected = torch.cat([
        mqa.reference_compress(
            *own, ratio=ratio, rotation=Rotation(positions, FREQUENCIES), norm=RMSNorm(weight),
            ape=ape, hadamard=options.get("hadamard", False),
        )
        for own in zip(kv, gates, strict=True)
    ])  # fmt: skip
    sequences = torch.arange(2)[:, None].expand(kv.shape[:2])
    is_first = positions < torch.tensor([[2], [count * ratio - 1]])
    slots = rng.permutation(2 * count)

    def fill(cache: Any, backend: Backend, **options: Any) -> None:
        rings = torch.full((2, 2, length, width), torch.nan, device=on_device)
        for new in (is_first, ~is_first):
            at, own = positions.expand_as(new)[new], sequences[new]
            mqa.compress(
                cache, kv[new].to(on_device), gates[new].to(on_device),
                mqa.DeviceSlots(slots[own * count + at // ratio].int().to(on_device)), ratio=ratio,
                state=mqa.CompressorState(*rings.unbind(1)), state_slots=own.int().to(on_device),
                rotation=Rotation(at.int().to(on_device), FREQUENCIES.to(on_device)),
                norm=RMSNorm(weight.to(on_device)), ape=ape if ape is None else ape.to(on_device),
                backend=backend, **options,
            )  # fmt: skip

    def check(backend: Backend) -> Accuracy:
        cache = nan_cache(variant, len(slots), device)
        fill(cache, backend, **options)
        expect_stored("entries", cache, slots, expected)
        # A format's rounding would hide a small error in the pooling.
        unquantised = torch.zeros(expected.shape, device=on_device)
        fill(unquantised, backend, hadamard=options.get("hadamard", False))
        return expect_close("unquantised entries", unquantised.cpu()[slots], expected, 0)

    return check


def _compress_options(variant: CompressVariant) -> dict[str, Any]:
    if isinstance(variant, IndexCompressVariant):
        return {"hadamard": variant.hadamard, "key_scales": variant.key_scales}
    return {}
