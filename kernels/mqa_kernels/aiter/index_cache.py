"""Writing to the indexer's FP8 cache, and reading it back."""

import torch

from mqa_kernels.aiter.arguments import (
    BYTE_DTYPES,
    as_fp8,
    by_block,
    check_output,
    indices_on,
    leading,
    slots_for,
)
from mqa_kernels.checks import check_choice, check_shape, checks_wait, with_contiguous_rows
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.index_layout import ELEMENTS, FORMAT_BY_DTYPE, IndexLayout
from mqa_kernels.indexer import backends
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.indexer.torch_backend import gathered_slots
from mqa_kernels.indexer.write import write_index_keys
from mqa_kernels.operators import operator


@operator("kv_cache")
def indexer_k_quant_and_cache(
    k: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    quant_block_size: int,
    scale_fmt: str | None,
    preshuffle: bool = False,
) -> None:
    """Quantises `k` `[tokens, head_dim]` into `kv_cache` `[num_blocks, block_size, head_dim + 4]`.

    A key has one scale, so `quant_block_size` must be `head_dim`. The `scale_fmt` "ue8m0" rounds
    it up to a power of two. A token with a negative slot is skipped.
    """
    check_shape("k", k.shape, ("tokens", "head_dim"))
    check_choice("quant_block_size", quant_block_size, [k.shape[1]])
    slots, keys = slots_for(slot_mapping, k)
    cache = wrap_index_cache(kv_cache, k.shape[1], preshuffle)
    write_index_keys(cache, keys, slots, key_scales="pow2" if is_pow2(scale_fmt) else "exact")


def is_pow2(scale_fmt: str | None) -> bool:
    if scale_fmt in ("mxfp8", "mxfp4"):
        raise InvalidArgument(f"scale_fmt is {scale_fmt!r}; a key's scale here is one float32")
    return scale_fmt == "ue8m0"


@operator("dst_k", "dst_scale")
def cp_gather_indexer_k_quant_cache(
    kv_cache: torch.Tensor,
    dst_k: torch.Tensor,
    dst_scale: torch.Tensor,
    block_table: torch.Tensor,
    cu_seq_lens: torch.Tensor,
    preshuffle: bool = False,
) -> None:
    """Copies the keys and scales of sequence b, unshuffled, to the rows from `cu_seq_lens[b]` on.

    `dst_k` is `[keys, head_dim]`. `dst_scale` is float32 `[keys]` or `[keys, 1]`, or their bytes.
    """
    key_dtypes = BYTE_DTYPES if kv_cache.dtype == torch.uint8 else (torch.uint8, kv_cache.dtype)
    check_output("dst_k", dst_k, ("keys", "head_dim"), key_dtypes, kv_cache.device)
    cache = wrap_index_cache(kv_cache, dst_k.shape[1], preshuffle)
    if dst_scale.ndim == 1:
        dst_scale = dst_scale[:, None]
    scale_shape = (len(dst_k), 4 if dst_scale.dtype in BYTE_DTYPES else 1)
    check_output("dst_scale", dst_scale, scale_shape, (torch.float32, *BYTE_DTYPES), dst_k.device)

    tables = indices_on(dst_k.device, "block_table", block_table, ("batch", "max_blocks"))
    offsets = indices_on(dst_k.device, "cu_seq_lens", cu_seq_lens, ("batch + 1",))
    offsets = leading("cu_seq_lens", offsets, len(tables) + 1).contiguous()
    if checks_wait():
        gathered_slots(cache, tables, offsets, len(dst_k))
    keys, scales = dst_k.contiguous(), dst_scale.contiguous()
    backends.load(cache.device.backend()).gather(
        cache,
        with_contiguous_rows(tables),
        offsets,
        keys.view(torch.uint8),
        scales.view(torch.float32),
    )
    for wanted, filled in ((dst_k, keys), (dst_scale, scales)):
        if filled is not wanted:
            wanted.copy_(filled)


def wrap_index_cache(
    kv_cache: torch.Tensor, key_bytes: int, shuffled: bool, flavour: torch.dtype | None = None
) -> IndexCache:
    """Views `[num_blocks, block_size, head_dim + 4]`, with or without a dimension for its one head.

    Padding in the last dimension lengthens a block, but moves nothing inside it. A `flavour` of
    uint8 means FP4.
    """
    one_head = (1,) if kv_cache.ndim == 4 else ()
    check_shape("kv_cache", kv_cache.shape, ("num_blocks", "block_size", *one_head, "head_dim + 4"))
    leading("kv_cache", kv_cache, key_bytes + 4, dim=kv_cache.ndim - 1)
    format = FORMAT_BY_DTYPE[as_fp8("kv_cache", kv_cache, flavour).dtype]
    layout = IndexLayout(
        format=format,
        head_dim=key_bytes * 8 // ELEMENTS[format].bits,
        block_size=kv_cache.shape[1],
        shuffled=bool(shuffled),
    )
    blocks = by_block("kv_cache", kv_cache.view(torch.uint8))
    return IndexCache.from_blocks(layout, blocks[:, : layout.block_bytes])
