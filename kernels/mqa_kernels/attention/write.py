"""Appending to a KV cache."""

from collections.abc import Sequence
from typing import Any, cast

import torch

from mqa_kernels.attention import backends
from mqa_kernels.attention.cache import KVCache, from_operands, operands
from mqa_kernels.checks import (
    FLOAT_DTYPES,
    IndexLike,
    Scalar,
    check_same_device,
    check_scalar,
    check_tensor,
    with_contiguous_rows,
)
from mqa_kernels.device import Backend
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.kv_layout import KVLayout, KVStrides
from mqa_kernels.operators import join_scalar, operator, split_scalar
from mqa_kernels.planning.slots import DeviceSlots, Slots, check_slots, slots_tensor


def check_kv(layout: KVLayout, keys: torch.Tensor, values: torch.Tensor, tokens: int) -> None:
    shape = (tokens, layout.kv_heads, layout.head_dim)
    check_tensor("keys", keys, shape, FLOAT_DTYPES)
    check_tensor("values", values, (*shape[:2], layout.value_dim), FLOAT_DTYPES)


def check_descales(layout: KVLayout, k_descale: Scalar, v_descale: Scalar) -> None:
    for name, descale in (("k_descale", k_descale), ("v_descale", v_descale)):
        check_scalar(name, descale)
        if not layout.fp8 and (isinstance(descale, torch.Tensor) or descale != 1):
            raise InvalidArgument(f"{name} is {descale}; a write to a {layout.dtype} cache needs 1")


def write_kv(
    cache: KVCache,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: Slots | DeviceSlots | IndexLike,
    *,
    k_descale: Scalar = 1.0,
    v_descale: Scalar = 1.0,
    backend: Backend | None = None,
) -> None:
    """Stores float `keys` and `values` `[tokens, kv_heads, head_dim]` at `slots` `[tokens]`.

    An FP8 cache stores them divided by their descales, saturating; attend with the same descales.
    With token scales, each vector is then scaled to fill the format's range.
    """
    layout, strides = cache.layout, cache.layout.strides
    _write_kv(
        *operands(cache), layout.dtype, layout.token_scales, layout.order,
        layout.kv_heads, layout.head_dim, layout.value_dim, layout.block_size,
        (strides.key_token, strides.key_head, strides.value_token, strides.value_head,
         strides.scale_head),
        keys, values, slots_tensor(slots, cache),
        *split_scalar(k_descale), *split_scalar(v_descale), backend,
    )  # fmt: skip


@operator("key_cache", "value_cache", "key_scales", "value_scales")
def _write_kv(
    key_cache: torch.Tensor,
    value_cache: torch.Tensor | None,
    key_scales: torch.Tensor | None,
    value_scales: torch.Tensor | None,
    dtype: torch.dtype,
    token_scales: bool,
    order: str,
    kv_heads: int,
    head_dim: int,
    value_dim: int,
    block_size: int,
    strides: Sequence[int],
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: torch.Tensor,
    k_descale: float,
    k_tensor: torch.Tensor | None,
    v_descale: float,
    v_tensor: torch.Tensor | None,
    backend: str | None,
) -> None:
    layout = KVLayout(
        kv_heads=kv_heads,
        head_dim=head_dim,
        block_size=block_size,
        dtype=dtype,
        order=cast(Any, order),
        token_scales=token_scales,
        value_head_dim=None if value_dim == head_dim else value_dim,
        strides=KVStrides(**dict(zip(vars(KVStrides()), strides, strict=True))),
    )
    cache = from_operands(layout, key_cache, value_cache, key_scales, value_scales)
    device, descales = (
        cache.device,
        (join_scalar(k_descale, k_tensor), join_scalar(v_descale, v_tensor)),
    )
    chosen = device.backend(cast(Backend | None, backend))
    check_slots(slots, cache.num_slots, device, chosen)
    check_kv(layout, keys, values, len(slots))
    check_descales(layout, *descales)
    check_same_device(
        device.torch_device, keys=keys, values=values, k_descale=k_tensor, v_descale=v_tensor
    )
    keys, values = with_contiguous_rows(keys), with_contiguous_rows(values)
    backends.load(chosen).write(cache, keys, values, slots.contiguous(), device, *descales)
