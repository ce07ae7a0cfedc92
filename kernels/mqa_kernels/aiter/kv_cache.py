"""Writing keys and values `[tokens, kv_heads, head_dim]` to a KV cache.

A token with a negative slot is skipped. A slot that appears twice ends up undefined.
"""

from dataclasses import replace

import torch

from mqa_kernels.aiter.arguments import as_fp8, by_block, check_output, may_read, scalar, slots_for
from mqa_kernels.attention.cache import KVCache
from mqa_kernels.attention.write import write_kv
from mqa_kernels.checks import check_choice, check_shape, check_tensor
from mqa_kernels.formats.kv_layout import KV_DTYPES, KVLayout, KVOrder, block_spans
from mqa_kernels.operators import operator


@operator("key_cache", "value_cache")
def reshape_and_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    k_scale: torch.Tensor | None = None,
    v_scale: torch.Tensor | None = None,
    asm_layout: bool = False,
) -> None:
    """Writes shuffled keys, and values that are shuffled too if `asm_layout`.

    Shuffled values may be declared 5-D, or as `[num_blocks, kv_heads, head_dim, block_size]`.
    `kv_cache_dtype` "auto" copies. "fp8" divides by the one-element scales, and saturates.
    """
    cache = _wrap_as(kv_cache_dtype, key_cache, value_cache, _order(asm_layout))
    _write(cache, key, value, slot_mapping, k_scale, v_scale)


@operator("key_cache", "value_cache")
def reshape_and_cache_flash(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    k_scale: torch.Tensor | None,
    v_scale: torch.Tensor | None,
) -> None:
    """As `reshape_and_cache`, for caches `[num_blocks, block_size, kv_heads, head_dim]`."""
    cache = _wrap_as(kv_cache_dtype, key_cache, value_cache, "plain")
    _write(cache, key, value, slot_mapping, k_scale, v_scale)


@operator("key_cache", "value_cache", "k_dequant_scales", "v_dequant_scales")
def reshape_and_cache_with_pertoken_quant(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    k_dequant_scales: torch.Tensor,
    v_dequant_scales: torch.Tensor,
    slot_mapping: torch.Tensor,
    asm_layout: bool,
) -> None:
    """As `reshape_and_cache` in FP8, with a scale for each key and each value.

    The scales are `[num_blocks, kv_heads, block_size]` if `asm_layout`, else `[kv_heads, slots]`.
    """
    cache = _wrap_as("fp8", key_cache, value_cache, _order(asm_layout))
    shape = cache.num_blocks, cache.layout.kv_heads, cache.layout.block_size
    targets = (
        _scales_by_block("k_dequant_scales", k_dequant_scales, shape, asm_layout, key.device),
        _scales_by_block("v_dequant_scales", v_dequant_scales, shape, asm_layout, key.device),
    )
    # The kernel needs a head's scales to lie together in each block, and both kinds alike.
    fits = targets[0].stride() == targets[1].stride() and targets[0].stride(2) == 1
    written = targets if fits and targets[0].stride(0) else [x.contiguous() for x in targets]
    slots, key, value = slots_for(slot_mapping, key, value)
    write_kv(with_token_scales(cache, *written), key, value, slots)
    for target, scales in zip(targets, written, strict=True):
        if scales is not target:
            target.copy_(scales)


def wrap_kv_cache(keys: torch.Tensor, values: torch.Tensor, order: KVOrder) -> KVCache:
    """Views AITER's pair of tensors, whose shapes spell out the layout."""
    check_choice("the dtype of key_cache", keys.dtype, KV_DTYPES)
    if keys.ndim and values.ndim:  # Views of one buffer can differ in their number of blocks.
        keys, values = keys[: len(values)], values[: len(keys)]
    if order == "plain":
        check_shape("key_cache", keys.shape, ("num_blocks", "block_size", "kv_heads", "head_dim"))
        check_tensor("value_cache", values, (*keys.shape[:3], "value_head_dim"), [keys.dtype])
        return KVCache.from_tensors(keys, values)
    pack = 16 // keys.dtype.itemsize
    shape = ("num_blocks", "kv_heads", f"head_dim / {pack}", "block_size", pack)
    check_shape("key_cache", keys.shape, shape)
    blocks, heads, strips, size, _ = keys.shape
    # AITER's callers often declare V as 4-D even when `asm_layout` shuffles its bytes.
    is_5d = order == "shuffled" and values.ndim != 4
    block = (size // pack, "value_head_dim", pack) if is_5d else ("value_head_dim", size)
    check_tensor("value_cache", values, (blocks, heads, *block), [keys.dtype])
    value_dim = values.shape[-2]
    layout = KVLayout(
        kv_heads=heads,
        head_dim=strips * pack,
        block_size=size,
        dtype=keys.dtype,
        order=order,
        value_head_dim=None if value_dim == strips * pack else value_dim,
    )
    return KVCache(layout, by_block("key_cache", keys), by_block("value_cache", values))


def with_token_scales(
    cache: KVCache, key_scales: torch.Tensor, value_scales: torch.Tensor
) -> KVCache:
    """Adds scales `[num_blocks, kv_heads, block_size]`, both with the same strides."""
    between_heads = 0 if key_scales[:1].is_contiguous() else key_scales.stride(1)
    strides = replace(cache.layout.strides, scale_head=between_heads)
    layout = replace(cache.layout, token_scales=True, strides=strides)
    keys, values = (
        scales.as_strided((len(scales), block_spans(layout)[2]), (scales.stride(0), 1))
        for scales in (key_scales, value_scales)
    )
    return replace(cache, layout=layout, key_scales=keys, value_scales=values)


def _order(asm_layout: bool) -> KVOrder:
    return "shuffled" if asm_layout else "shuffled_keys"


def _wrap_as(
    kv_cache_dtype: str, keys: torch.Tensor, values: torch.Tensor, order: KVOrder
) -> KVCache:
    check_choice("kv_cache_dtype", kv_cache_dtype, ("auto", "fp8", "fp8_e4m3"))
    if kv_cache_dtype != "auto":
        return wrap_kv_cache(as_fp8("key_cache", keys), as_fp8("value_cache", values), order)
    check_choice("the dtype of an 'auto' key_cache", keys.dtype, (torch.bfloat16, torch.float16))
    return wrap_kv_cache(keys, values, order)


def _write(
    cache: KVCache,
    key: torch.Tensor,
    value: torch.Tensor,
    slot_mapping: torch.Tensor,
    k_scale: torch.Tensor | None,
    v_scale: torch.Tensor | None,
) -> None:
    k_descale, v_descale = scalar("k_scale", k_scale), scalar("v_scale", v_scale)
    if not cache.layout.fp8 and not may_read(key):
        k_descale = v_descale = 1.0  # Engines pass their scales of 1 for any cache.
    slots, key, value = slots_for(slot_mapping, key, value)
    write_kv(cache, key, value, slots, k_descale=k_descale, v_descale=v_descale)


def _scales_by_block(
    name: str,
    scales: torch.Tensor,
    shape: tuple[int, int, int],
    asm_layout: bool,
    device: torch.device,
) -> torch.Tensor:
    """A view `[num_blocks, kv_heads, block_size]` of either of AITER's arrangements."""
    blocks, heads, size = shape
    if scales.ndim == 4:
        scales = scales.squeeze(3)  # As `pa_decode_gluon` takes them.
    if not asm_layout and scales.shape == shape and scales.is_contiguous():
        scales = scales.view(heads, blocks * size)  # AITER goes by `asm_layout`, not the shape.
    check_output(
        name, scales, shape if asm_layout else (heads, blocks * size), [torch.float32], device
    )
    return scales if asm_layout else scales.unflatten(1, (blocks, size)).transpose(0, 1)
