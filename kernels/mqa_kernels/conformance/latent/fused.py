"""The self-checks of the kernels behind AITER's fused writers, which take no back end by name."""

from dataclasses import dataclass

import torch

from mqa_kernels import Backend, Device, IndexLayout, LatentLayout, Rotation, reference_rotate
from mqa_kernels.conformance.compare import Accuracy
from mqa_kernels.conformance.indexer.variants import INDEX_CACHE
from mqa_kernels.conformance.latent.transforms import expect_close, expect_stored, nan_cache
from mqa_kernels.conformance.latent.variants import LATENT_CACHE
from mqa_kernels.conformance.latent.writes import LatentWriteVariant
from mqa_kernels.conformance.results import Check
from mqa_kernels.conformance.samples import Rng
from mqa_kernels.conformance.variants import Variant
from mqa_kernels.latent import write_backends
from mqa_kernels.latent.compressor import IndexTarget
from mqa_kernels.latent.indexer_inputs import IndexerInputs
from mqa_kernels.latent.rotation import PAIRS, Transform
from mqa_kernels.latent.vectors import Move, Vectors

_SLOTS = torch.tensor([4, 0, -1, 2, 5])
_LIVE = _SLOTS >= 0


@dataclass(frozen=True, kw_only=True)
class FusedWriteVariant(Variant):
    label, cache_kind = "write", LATENT_CACHE
    layout: LatentLayout
    fused_heads: int


@dataclass(frozen=True, kw_only=True)
class FusedIndexVariant(Variant):
    label, cache_kind = "write", INDEX_CACHE
    layout: IndexLayout
    fused_heads: int


def _rotation(device: torch.device | str, *, is_neox: bool) -> Rotation:
    angles = Rng().uniform(9, PAIRS) * 7
    cos, sin = (table.to(device) for table in (angles.cos(), angles.sin()))
    return Rotation(torch.tensor([8, 0, 3, 3, 5], device=device), cos=cos, sin=sin, is_neox=is_neox)


def fused_write_check(variant: FusedWriteVariant, device: Device) -> Check:
    layout, on_device = variant.layout, device.torch_device
    x = Rng().normal(len(_SLOTS), 1 + variant.fused_heads, layout.head_dim).bfloat16()
    expected = reference_rotate(x, _rotation("cpu", is_neox=False))
    writes = LatentWriteVariant(layout=layout)

    def check(backend: Backend) -> Accuracy:
        cache, given = nan_cache(variant, len(_SLOTS), device), x.to(on_device)
        q_out = torch.zeros(given[:, 1:].shape, dtype=layout.token.dtype, device=on_device)
        moves = (
            Move(Vectors.of(given[:, 0]), Vectors.in_cache(cache, writes.descale), "at_slot"),
            Move(Vectors.of(given[:, 1:]), Vectors.of(q_out), "always"),
        )
        transform = Transform(rotation=_rotation(on_device, is_neox=False))
        write_backends.run_moves(moves, _SLOTS.to(on_device), transform, backend)
        expect_close("queries", q_out, expected[:, 1:], writes.rounding_error())
        return expect_stored("keys", cache, _SLOTS[_LIVE], expected[_LIVE, 0])

    return check


def fused_index_check(variant: FusedIndexVariant, device: Device) -> Check:
    """The inputs are float32, so that only the FP8 rounds."""
    rng, on_device, fp8 = Rng(), device.torch_device, variant.layout.element
    q, keys = rng.normal(len(_SLOTS), variant.fused_heads, 128), rng.normal(len(_SLOTS), 128) + 1
    weight, bias, weights = rng.uniform(128) + 0.5, rng.normal(128), rng.uniform(*q.shape[:2]) + 1
    normed = torch.nn.functional.layer_norm(keys, [128], weight, bias, 1e-6)
    expected_keys, expected_q = (
        reference_rotate(x.roll(64, -1), _rotation("cpu", is_neox=True)).roll(64, -1)
        for x in (normed, q * weights[..., None] * 0.25)
    )

    def check(backend: Backend) -> Accuracy:
        cache = nan_cache(variant, len(_SLOTS), device)
        q_out = torch.zeros(q.shape, dtype=fp8.dtype, device=on_device)
        weights_out = torch.zeros(weights.shape, device=on_device)
        inputs = IndexerInputs(
            keys.to(on_device), weight.to(on_device), bias.to(on_device), 1e-6,
            q.to(on_device), q_out, weights.to(on_device), weights_out, 0.25, every_query=True,
        )  # fmt: skip
        rotation, target = _rotation(on_device, is_neox=True), IndexTarget(cache, pow2=True)
        writer = write_backends.load(backend)
        writer.write_indexer(inputs, _SLOTS.to(on_device), rotation, target, device)
        weighted = q_out.cpu().float() * weights_out.cpu()[..., None]
        expect_close("weighted queries", weighted, expected_q, 0.5 ** (fp8.mantissa_bits + 1))
        return expect_stored("keys", cache, _SLOTS[_LIVE], expected_keys[_LIVE])

    return check
