"""What engines call to schedule AITER's `mla_decode_fwd`. Ours balances its own work."""

from typing import TypeAlias

import torch

from mqa_kernels.aiter.arguments import check_count
from mqa_kernels.errors import InvalidArgument

BufferInfo: TypeAlias = tuple[int | tuple[int, int], torch.dtype]


def get_mla_metadata_info_v1(
    batch_size: int,
    max_seqlen_qo: int,
    num_head_qo: int,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    is_sparse: bool,
    fast_mode: bool = True,
    num_kv_splits: int = 32,
    intra_batch_mode: bool = False,
    max_split_per_batch: int = -1,
) -> tuple[BufferInfo, ...]:
    """The shape and dtype of the six work and reduce buffers: AITER's, for a single work item."""
    shapes: list[int | tuple[int, int]] = [2, (1, 8), 2, (1, 2), 1]
    return (2, torch.uint64), *[(shape, torch.int32) for shape in shapes]


def get_mla_metadata_v1(
    seqlens_qo_indptr: torch.Tensor,
    seqlens_kv_indptr: torch.Tensor,
    kv_last_page_lens: torch.Tensor,
    num_heads_per_head_k: int,
    num_heads_k: int,
    is_causal: bool,
    work_metadata_ptrs: torch.Tensor,
    work_info_set: torch.Tensor,
    work_indptr: torch.Tensor,
    reduce_indptr: torch.Tensor,
    reduce_final_map: torch.Tensor,
    reduce_partial_map: torch.Tensor,
    page_size: int = 1,
    kv_granularity: int = 16,
    max_seqlen_qo: int = -1,
    uni_seqlen_qo: int = -1,
    fast_mode: bool = True,
    topk: int = -1,
    max_split_per_batch: int = -1,
    intra_batch_mode: bool = False,
    is_cp_round_robin: bool = False,
    mla_version: int = 0,
    dtype_q_nope: torch.dtype | None = None,
    dtype_q_rope: torch.dtype | None = None,
    dtype_kv_nope: torch.dtype | None = None,
    dtype_kv_rope: torch.dtype | None = None,
    dtype_q: torch.dtype | None = None,
    dtype_kv: torch.dtype | None = None,
) -> None:
    """Leaves the buffers as they are. It refuses `topk`, which alone would change a result."""
    if topk >= 0:
        raise InvalidArgument(
            f"topk is {topk}; it must be -1. For sparse attention, make each row a sequence"
        )


def get_meta_param(
    num_kv_splits: int | None,
    bs: int,
    total_kv: int,
    nhead: int,
    max_seqlen_q: int,
    dtype: torch.dtype,
    tg_factor: int = 1,
    ignore_total_kv: int = 0,
) -> tuple[int, torch.Tensor]:
    """A `num_kv_splits`, 1 unless it is given, and its `num_kv_splits_indptr`."""
    splits = check_count("num_kv_splits", 1 if num_kv_splits is None else num_kv_splits)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return splits, torch.arange(0, (bs + 1) * splits, splits, dtype=torch.int32, device=device)
