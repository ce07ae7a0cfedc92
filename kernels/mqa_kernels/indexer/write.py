"""Quantising the indexer's keys and queries."""

from dataclasses import replace
from typing import Any, Literal, TypeAlias, cast

import torch

from mqa_kernels.checks import (
    FLOAT_DTYPES,
    IndexLike,
    check_choice,
    check_same_device,
    check_tensor,
    with_contiguous_rows,
)
from mqa_kernels.device import Backend, Device
from mqa_kernels.formats.index_layout import IndexLayout
from mqa_kernels.indexer import backends
from mqa_kernels.indexer.cache import IndexCache, from_operands, operands
from mqa_kernels.operators import operator
from mqa_kernels.planning.slots import DeviceSlots, Slots, check_slots, slots_tensor

KeyScales: TypeAlias = Literal["pow2", "exact"]

# The least magnitude that a scale is made for: DeepSeek V3.2's in FP8, AITER's in FP4.
_KEY_FLOOR = 1e-4
_QUERY_FLOOR = 1e-10
_FP4_FLOOR = 6 * 2.0**-126


def key_floor(layout: IndexLayout) -> float:
    return _FP4_FLOOR if layout.fp4 else _KEY_FLOOR


def check_key_scales(layout: IndexLayout, key_scales: object) -> None:
    check_choice("key_scales", key_scales, ("pow2",) if layout.fp4 else ("pow2", "exact"))


def check_index_keys(layout: IndexLayout, keys: torch.Tensor, tokens: int) -> None:
    check_tensor("keys", keys, (tokens, layout.head_dim), FLOAT_DTYPES)


def write_index_keys(
    cache: IndexCache,
    keys: torch.Tensor,
    slots: Slots | DeviceSlots | IndexLike,
    *,
    key_scales: KeyScales = "pow2",
    backend: Backend | None = None,
) -> None:
    """Quantises float `keys` `[tokens, head_dim]` and stores them at `slots` `[tokens]`.

    A key's scale is its largest magnitude over the format's; "pow2" rounds that up to a power of
    two. FP4 has a "pow2" scale for each 32 elements. A key that holds a NaN or an infinity gets
    a NaN scale, and so scores NaN.
    """
    layout, slots = cache.layout, slots_tensor(slots, cache)
    kind = layout.format, layout.head_dim, layout.block_size, layout.shuffled
    values, scales = operands(cache)
    _write_index_keys(values, scales, *kind, keys, slots, key_scales, backend)


@operator("values", "scales")
def _write_index_keys(
    values: torch.Tensor,
    scales: torch.Tensor | None,
    format: str,
    head_dim: int,
    block_size: int,
    shuffled: bool,
    keys: torch.Tensor,
    slots: torch.Tensor,
    key_scales: str,
    backend: str | None,
) -> None:
    kind: Any = {"format": format, "head_dim": head_dim, "block_size": block_size}
    cache = from_operands(IndexLayout(**kind, shuffled=shuffled), values, scales)
    check_key_scales(cache.layout, key_scales)
    device = cache.device
    chosen = device.backend(cast(Backend | None, backend))
    check_slots(slots, cache.num_slots, device, chosen)
    check_index_keys(cache.layout, keys, len(slots))
    check_same_device(device.torch_device, keys=keys)
    backends.load(chosen).write(
        cache,
        with_contiguous_rows(keys),
        slots.contiguous(),
        device,
        pow2=key_scales == "pow2",
        floor=key_floor(cache.layout),
    )


def quantize_queries(
    q: torch.Tensor, layout: IndexLayout, *, backend: Backend | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises float `q` `[rows, heads, head_dim]` into the `q` and `q_scales` of `mqa_logits`."""
    check_tensor("q", q, ("rows", "heads", layout.head_dim), FLOAT_DTYPES)
    rows, heads, _ = q.shape
    values = q.new_empty((rows, heads, layout.key_bytes), dtype=torch.uint8)
    scales = q.new_empty((rows, heads, layout.scales_per_key), dtype=layout.scale_dtype)
    # Each head is quantised as a key would be, in a cache with one key to a block.
    flat = IndexCache(
        replace(layout, block_size=1, shuffled=False), values.flatten(0, 1), scales.flatten(0, 1)
    )
    device, floor = Device.of(q.device), _FP4_FLOOR if layout.fp4 else _QUERY_FLOOR
    backends.load(device.backend(backend)).write(
        flat, q.flatten(0, 1).contiguous(), None, device, pow2=True, floor=floor
    )
    return values.view(layout.element.dtype), scales.squeeze(2)
