"""V4's compressor, which pools every 4 or 128 tokens into one entry of a cache."""

from dataclasses import replace
from typing import Any, cast

import torch

from mqa_kernels.checks import (
    FLOAT_DTYPES,
    IndexLike,
    check_choice,
    check_shape,
    check_tensor,
    check_type,
)
from mqa_kernels.device import Backend, Device
from mqa_kernels.formats.index_layout import IndexLayout
from mqa_kernels.indexer import cache as index_caches
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.indexer.write import KeyScales, check_key_scales
from mqa_kernels.latent import cache as latent_caches
from mqa_kernels.latent import rotation as rotations
from mqa_kernels.latent import write_backends
from mqa_kernels.latent.cache import LatentCache
from mqa_kernels.latent.compressor import (
    Compression,
    CompressorState,
    IndexTarget,
    Target,
    check_compression,
    check_sequences,
)
from mqa_kernels.latent.rotation import (
    RMSNorm,
    Rotation,
    Transform,
    check_positions,
    check_transform,
)
from mqa_kernels.latent.vectors import Vectors, check_writable, dense
from mqa_kernels.operators import operator
from mqa_kernels.planning.slots import DeviceSlots, Slots, check_slots, slots_tensor


def compress(
    cache: LatentCache | IndexCache | torch.Tensor,
    kv: torch.Tensor,
    gates: torch.Tensor,
    slots: Slots | DeviceSlots | IndexLike,
    *,
    ratio: int,
    state: CompressorState,
    state_slots: torch.Tensor,
    rotation: Rotation,
    norm: RMSNorm,
    ape: torch.Tensor | None = None,
    hadamard: bool = False,
    key_scales: KeyScales = "pow2",
    backend: Backend | None = None,
) -> None:
    """Stores the entry that each new token completes, then keeps the last tokens in `state`.

    Args:
        cache: has keys of 512 or 128. A float tensor `[slots, head_dim]` gets them unquantised.
        kv, gates: float `[tokens, width]`. The width is `2 * head_dim` at ratio 4, else `head_dim`.
            A sequence's tokens must lie together, in order.
        slots: `[tokens]`, where the entry goes. It counts only for a token at a position p with
            `(p + 1) % ratio == 0`, which completes entry `p // ratio`. -1 skips the entry.
            Only `DeviceSlots` may repeat a slot for the other tokens.
        state_slots: int32 or int64 `[tokens]`, the rings of each token's sequence. A token whose
            state slot or position is negative is padding.
        rotation: has each token's position. An entry is rotated by that of its own first token.
        ape: float `[ratio, width]`, whose row `p % ratio` is added to the gates.
        key_scales: for an `IndexCache`, as in `write_index_keys`.
    """
    check_type("cache", cache, LatentCache, IndexCache, torch.Tensor)
    check_type("state", state, CompressorState)
    check_type("rotation", rotation, Rotation)
    check_type("norm", norm, RMSNorm)
    if isinstance(cache, torch.Tensor) and not isinstance(slots, DeviceSlots):
        check_shape("cache", cache.shape, ("slots", "head_dim"))
        slots = Slots.for_cache(slots, len(cache), Device.of(cache.device)).uploaded[0]
    else:
        slots = slots_tensor(slots, cache)
    destination, steps = _operands(cache), rotations.operands(norm, rotation)
    step = state.kv, state.gates, kv, gates, ape, slots, state_slots, ratio
    arguments = *destination, *step, *steps, hadamard, key_scales, backend
    _compress(*arguments)


def _operands(
    cache: LatentCache | IndexCache | torch.Tensor,
) -> tuple[str | None, int, torch.Tensor, torch.Tensor | None, int | None, bool]:
    if isinstance(cache, torch.Tensor):
        return None, 1, cache, None, None, False
    if isinstance(cache, LatentCache):
        return *latent_caches.operands(cache), None, False
    layout, (values, scales) = cache.layout, index_caches.operands(cache)
    return layout.format, layout.block_size, values, scales, layout.head_dim, layout.shuffled


@operator("data", "scales", "kv_state", "gate_state")
def _compress(
    format: str | None,
    block_size: int,
    data: torch.Tensor,
    scales: torch.Tensor | None,
    index_dim: int | None,
    shuffled: bool,
    kv_state: torch.Tensor,
    gate_state: torch.Tensor,
    kv: torch.Tensor,
    gates: torch.Tensor,
    ape: torch.Tensor | None,
    slots: torch.Tensor,
    state_slots: torch.Tensor,
    ratio: int,
    weight: torch.Tensor | None,
    eps: float,
    positions: torch.Tensor,
    frequencies: torch.Tensor | None,
    cos: torch.Tensor | None,
    sin: torch.Tensor | None,
    offset: int,
    is_neox: bool,
    hadamard: bool,
    key_scales: str,
    backend: str | None,
) -> None:
    target, head_dim = _target(format, block_size, data, scales, index_dim, shuffled, key_scales)
    device, norm = Device.of(data.device), RMSNorm(weight, eps)
    chosen = device.backend(cast(Backend | None, backend))
    rotation = Rotation(positions, frequencies, cos=cos, sin=sin, offset=offset, is_neox=is_neox)
    state = CompressorState(kv_state, gate_state)
    step = Compression(kv, gates, ape, state, state_slots, slots, rotation, ratio, head_dim)
    check_slots(slots, target.num_slots, device, chosen)
    check_compression(step, data.device)
    transform = Transform(norm, rotation, hadamard=hadamard)
    check_transform(transform, len(slots), head_dim, data.device)
    transform = transform._replace(rotation=replace(rotation, offset=offset + 1 - ratio))
    if write_backends.checks_values(chosen):
        check_sequences(step)
        check_positions(transform.rotation, step.makes_entry())
    step = step._replace(
        kv=dense(kv), gates=dense(gates), ape=ape if ape is None else dense(ape), slots=dense(slots)
    )
    write_backends.load(chosen).compress(step, transform, target, device)


def _target(
    format: Any,
    block_size: int,
    data: torch.Tensor,
    scales: torch.Tensor | None,
    index_dim: int | None,
    shuffled: bool,
    key_scales: str,
) -> tuple[Target, int]:
    """Where the entries go, and their `head_dim`."""
    if index_dim is not None:
        layout = IndexLayout(
            format=format, head_dim=index_dim, block_size=block_size, shuffled=shuffled
        )
        check_key_scales(layout, key_scales)
        keys = index_caches.from_operands(layout, data, scales)
        return IndexTarget(keys, key_scales == "pow2"), index_dim
    check_choice("key_scales without an index cache", key_scales, ["pow2"])
    if format is None:
        check_tensor("cache", data, ("slots", "head_dim"), FLOAT_DTYPES)
        check_writable("cache", data)
        return Vectors.of(data), data.shape[1]
    cache = latent_caches.from_operands(format, block_size, data, scales)
    return Vectors.in_cache(cache), cache.layout.head_dim
