"""Writing to the indexer's FP8 cache, and reading it back."""

import numpy as np
import torch

from mqa_kernels.aiter.arguments import (
    BYTE_DTYPES,
    as_fp8,
    by_block,
    check_output,
    host_slots,
    leading,
)
from mqa_kernels.checks import check_choice, check_prefix_sums, check_shape, host_indices
from mqa_kernels.formats.index_layout import FORMAT_BY_DTYPE, IndexLayout
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.indexer.write import write_index_keys
from mqa_kernels.planning.rows import Rows

_KEYS_AT_ONCE = 2**16
"""A gather takes an int64 offset for every byte that it moves."""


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
    write_index_keys(
        wrap_index_cache(kv_cache, k.shape[1], preshuffle),
        k,
        host_slots(slot_mapping),
        key_scales="pow2" if scale_fmt == "ue8m0" else "exact",
    )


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

    offsets = host_indices("cu_seq_lens", cu_seq_lens, (len(block_table) + 1,))
    check_prefix_sums("cu_seq_lens", offsets, len(dst_k))
    block_size = cache.layout.block_size
    rows = Rows.decode(block_table, np.diff(offsets)).checked(block_size, cache.num_blocks)
    slots = np.concatenate([offsets[:0], *(rows.slots(r, block_size) for r in range(len(rows)))])
    for first in range(0, len(slots), _KEYS_AT_ONCE):
        span = slice(first, min(first + _KEYS_AT_ONCE, len(slots)))
        codes, scales = cache.gather(torch.from_numpy(slots[span]).to(dst_k.device))
        dst_k[span], dst_scale[span] = codes.view(dst_k.dtype), scales.view(dst_scale.dtype)


def wrap_index_cache(
    kv_cache: torch.Tensor, head_dim: int, shuffled: bool, flavour: torch.dtype | None = None
) -> IndexCache:
    """Views `[num_blocks, block_size, head_dim + 4]`, with or without a dimension for its one head.

    Padding in the last dimension lengthens a block, but moves nothing inside it.
    """
    one_head = (1,) if kv_cache.ndim == 4 else ()
    check_shape("kv_cache", kv_cache.shape, ("num_blocks", "block_size", *one_head, "head_dim + 4"))
    leading("kv_cache", kv_cache, head_dim + 4, dim=kv_cache.ndim - 1)
    layout = IndexLayout(
        format=FORMAT_BY_DTYPE[as_fp8("kv_cache", kv_cache, flavour).dtype],
        head_dim=head_dim,
        block_size=kv_cache.shape[1],
        shuffled=bool(shuffled),
    )
    blocks = by_block("kv_cache", kv_cache.view(torch.uint8))
    return IndexCache.from_blocks(layout, blocks[:, : layout.block_bytes])
