"""Writing keys and values `[tokens, kv_heads, head_dim]` to a KV cache.

A token with a negative slot is skipped.
"""

from dataclasses import replace

import torch

from mqa_kernels.aiter.arguments import as_fp8, by_block, check_output, host_slots, scalar
from mqa_kernels.attention.cache import KVCache
from mqa_kernels.attention.write import write_kv
from mqa_kernels.checks import check_choice, check_shape, check_tensor
from mqa_kernels.formats.kv_layout import KV_DTYPES, KVLayout, KVOrder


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
    targets = (
        _scales_by_block("k_dequant_scales", k_dequant_scales, cache, asm_layout),
        _scales_by_block("v_dequant_scales", v_dequant_scales, cache, asm_layout),
    )
    # The kernel needs a block's scales to lie together, which the caller's need not.
    staged = [target.new_empty(target.shape) for target in targets]
    slots = host_slots(slot_mapping)
    write_kv(with_token_scales(cache, *staged), key, value, slots)
    written = torch.from_numpy(slots[slots >= 0]).to(key.device)
    block, token = written // cache.layout.block_size, written % cache.layout.block_size
    for target, scales in zip(targets, staged, strict=True):
        target[block, :, token] = scales[block, :, token]


def wrap_kv_cache(keys: torch.Tensor, values: torch.Tensor, order: KVOrder) -> KVCache:
    """Views AITER's pair of tensors, whose shapes spell out the layout."""
    check_choice("the dtype of key_cache", keys.dtype, KV_DTYPES)
    pack = 16 // keys.dtype.itemsize
    if order == "plain":
        check_shape("key_cache", keys.shape, ("num_blocks", "block_size", "kv_heads", "head_dim"))
        blocks, size, heads, dim = keys.shape
    else:
        shape = ("num_blocks", "kv_heads", f"head_dim / {pack}", "block_size", pack)
        check_shape("key_cache", keys.shape, shape)
        blocks, heads, strips, size, _ = keys.shape
        dim = strips * pack
    layout = KVLayout(kv_heads=heads, head_dim=dim, block_size=size, dtype=keys.dtype, order=order)
    value_block = {
        "plain": (size, heads, dim),
        "shuffled": (heads, size // pack, dim, pack),
        "shuffled_keys": (heads, dim, size),
    }
    # AITER's callers often declare V as 4-D even when `asm_layout` shuffles its bytes.
    declared = "shuffled_keys" if order == "shuffled" and values.ndim == 4 else order
    check_tensor("value_cache", values, (blocks, *value_block[declared]), [keys.dtype])
    return KVCache(layout, by_block("key_cache", keys), by_block("value_cache", values))


def with_token_scales(
    cache: KVCache, key_scales: torch.Tensor, value_scales: torch.Tensor
) -> KVCache:
    """Adds contiguous scales `[num_blocks, kv_heads, block_size]`."""
    return replace(
        cache,
        layout=replace(cache.layout, token_scales=True),
        key_scales=key_scales.flatten(1),
        value_scales=value_scales.flatten(1),
    )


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
    write_kv(cache, key, value, host_slots(slot_mapping), k_descale=k_descale, v_descale=v_descale)


def _scales_by_block(
    name: str, scales: torch.Tensor, cache: KVCache, asm_layout: bool
) -> torch.Tensor:
    """A view `[num_blocks, kv_heads, block_size]` of either of AITER's arrangements."""
    blocks, heads, size = cache.num_blocks, cache.layout.kv_heads, cache.layout.block_size
    shape = (blocks, heads, size) if asm_layout else (heads, blocks * size)
    if asm_layout and scales.ndim == 4:
        scales = scales.squeeze(3)  # As `pa_decode_gluon` takes them.
    check_output(name, scales, shape, [torch.float32], cache.keys.device)
    return scales if asm_layout else scales.unflatten(1, (blocks, size)).transpose(0, 1)
