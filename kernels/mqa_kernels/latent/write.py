"""Appending to a latent cache."""

import torch

from mqa_kernels.checks import (
    FLOAT_DTYPES,
    IndexLike,
    Scalar,
    check_same_device,
    check_scalar,
    check_shape,
    check_tensor,
    check_type,
)
from mqa_kernels.device import Backend
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.latent_layout import LatentLayout
from mqa_kernels.latent import cache as caches
from mqa_kernels.latent import rotation as rotations
from mqa_kernels.latent.cache import LatentCache
from mqa_kernels.latent.rotation import RMSNorm, Rotation, Transform, check_transform
from mqa_kernels.latent.vectors import Move, Vectors, dense
from mqa_kernels.latent.write_backends import run_moves
from mqa_kernels.operators import join_scalar, operator, split_scalar
from mqa_kernels.planning.slots import DeviceSlots, Slots, slots_tensor


def check_latent_keys(layout: LatentLayout, keys: torch.Tensor, tokens: int) -> None:
    check_tensor("keys", keys, (tokens, layout.head_dim), FLOAT_DTYPES)


def check_latent_descale(layout: LatentLayout, kv_descale: Scalar) -> None:
    check_scalar("kv_descale", kv_descale)
    if not layout.takes_descale and (isinstance(kv_descale, torch.Tensor) or kv_descale != 1):
        raise InvalidArgument(
            f"kv_descale is {kv_descale}; a write to a {layout.format} cache needs 1"
        )


def write_latent(
    cache: LatentCache,
    keys: torch.Tensor,
    slots: Slots | DeviceSlots | IndexLike,
    *,
    kv_descale: Scalar = 1.0,
    norm: RMSNorm | None = None,
    rotation: Rotation | None = None,
    backend: Backend | None = None,
) -> None:
    """Stores float `keys` `[tokens, head_dim]` at `slots` `[tokens]`.

    A cache of plain FP8 stores them divided by `kv_descale`; attend with the same. FP8 and float16
    saturate, and a NaN stays a NaN. `norm` and `rotation` come first, as in `rotate`.
    """
    check_type("cache", cache, LatentCache)
    stored, steps = caches.operands(cache), rotations.operands(norm, rotation)
    slots, descale = slots_tensor(slots, cache), split_scalar(kv_descale)
    arguments = *stored, keys, slots, *descale, *steps, backend
    _write_latent(*arguments)


@operator("data", "scales")
def _write_latent(
    format: str,
    block_size: int,
    data: torch.Tensor,
    scales: torch.Tensor | None,
    keys: torch.Tensor,
    slots: torch.Tensor,
    kv_descale: float,
    kv_tensor: torch.Tensor | None,
    weight: torch.Tensor | None,
    eps: float | None,
    positions: torch.Tensor | None,
    frequencies: torch.Tensor | None,
    cos: torch.Tensor | None,
    sin: torch.Tensor | None,
    offset: int,
    is_neox: bool,
    backend: str | None,
) -> None:
    cache = caches.from_operands(format, block_size, data, scales)
    descale = join_scalar(kv_descale, kv_tensor)
    transform = Transform(
        *rotations.from_operands(weight, eps, positions, frequencies, cos, sin, offset, is_neox)
    )
    check_shape("slots", slots.shape, ("tokens",))
    check_latent_keys(cache.layout, keys, len(slots))
    check_latent_descale(cache.layout, descale)
    check_same_device(data.device, keys=keys, kv_descale=kv_tensor)
    check_transform(transform, len(keys), cache.layout.head_dim, data.device)
    move = Move(Vectors.of(dense(keys)), Vectors.in_cache(cache, descale), "at_slot")
    run_moves([move], slots, transform, backend)
