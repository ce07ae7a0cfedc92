"""Appending to a KV cache."""

import torch

from mqa_kernels.attention import backends
from mqa_kernels.attention.cache import KVCache
from mqa_kernels.checks import (
    FLOAT_DTYPES,
    IndexLike,
    Scalar,
    check_same_device,
    check_scalar,
    check_tensor,
)
from mqa_kernels.device import Backend
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.kv_layout import KVLayout
from mqa_kernels.planning.slots import Slots


def check_kv(layout: KVLayout, keys: torch.Tensor, values: torch.Tensor, tokens: int) -> None:
    shape = (tokens, layout.kv_heads, layout.head_dim)
    check_tensor("keys", keys, shape, FLOAT_DTYPES)
    check_tensor("values", values, shape, FLOAT_DTYPES)


def check_descales(layout: KVLayout, k_descale: Scalar, v_descale: Scalar) -> None:
    for name, descale in (("k_descale", k_descale), ("v_descale", v_descale)):
        check_scalar(name, descale)
        if not layout.fp8 and (isinstance(descale, torch.Tensor) or descale != 1):
            raise InvalidArgument(f"{name} is {descale}; a write to a {layout.dtype} cache needs 1")


def write_kv(
    cache: KVCache,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: Slots | IndexLike,
    *,
    k_descale: Scalar = 1.0,
    v_descale: Scalar = 1.0,
    backend: Backend | None = None,
) -> None:
    """Stores float `keys` and `values` `[tokens, kv_heads, head_dim]` at `slots` `[tokens]`.

    An FP8 cache stores them divided by their descales, saturating; attend with the same descales.
    With token scales, each vector is then scaled to fill the format's range.
    """
    device = cache.device
    slots = Slots.for_cache(slots, cache.num_slots, device)
    check_kv(cache.layout, keys, values, len(slots))
    check_descales(cache.layout, k_descale, v_descale)
    check_same_device(
        device.torch_device, keys=keys, values=values, k_descale=k_descale, v_descale=v_descale
    )
    backends.load(device.backend(backend)).write(
        cache,
        keys.contiguous(),
        values.contiguous(),
        slots.uploaded[0],
        device,
        k_descale,
        v_descale,
    )
