"""MQA logits over FP8 keys, paged or laid end to end."""

import torch

from mqa_kernels.aiter.arguments import check_count, check_output, indices_on, on_stream
from mqa_kernels.aiter.index_cache import wrap_index_cache
from mqa_kernels.aiter.logits import decode_rows, new_logits, score
from mqa_kernels.checks import FLOAT_DTYPES, check_choice, check_int, check_shape, check_tensor
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.floats import FP8_BY_DTYPE
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.operators import operator
from mqa_kernels.planning.device_rows import DeviceRows
from mqa_kernels.planning.rows import MAX_CONTEXT
from mqa_kernels.planning.schedule import MAX_SPLIT_KV


def deepgemm_fp8_paged_mqa_logits(
    q_fp8: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    out_logits: torch.Tensor,
    context_lens: torch.Tensor,
    kv_indices: torch.Tensor,
    max_model_len: int,
    Preshuffle: bool = False,
    KVBlockSize: int = 1,
    ChunkK: int = 256,
    TotalCuCount: int | None = None,
    WavePerEU: int = 2,
    VarCtxSchedule: torch.Tensor | None = None,
    SplitKV: int | None = None,
    *,
    clean_logits: bool = True,
    PersistentSchedule: torch.Tensor | None = None,
) -> None:
    """Scores `q_fp8` `[batch, next_n, heads, head_dim]` into `out_logits` `[rows, max_model_len]`.

    `ChunkK`, `TotalCuCount`, `WavePerEU` and the two schedules are not needed.

    Args:
        kv_cache: `[num_blocks, KVBlockSize, 1, head_dim + 4]`. Bytes have the flavour of `q_fp8`.
        context_lens: `[batch]`, counting the new tokens, or each row's end `[batch, next_n]`.
        SplitKV: split every row so many ways. By default the work is balanced.
        clean_logits: set the columns past a row's end to -inf. Otherwise they are left alone.
    """
    if SplitKV is not None:
        if VarCtxSchedule is not None:
            raise InvalidArgument(f"SplitKV is {SplitKV!r}; it cannot be set with VarCtxSchedule")
        if isinstance(SplitKV, bool) or not isinstance(SplitKV, int) or SplitKV < 1:
            raise InvalidArgument(f"SplitKV is {SplitKV!r}; it must be None or a positive int")
        # AITER has no upper limit. Every split gives the same bits, so a clamp cannot show.
        SplitKV = min(SplitKV, MAX_SPLIT_KV)
    elif VarCtxSchedule is None and (TotalCuCount, WavePerEU) != (None, 2):
        check_count("TotalCuCount", 1 if TotalCuCount is None else TotalCuCount)
        check_count("WavePerEU", WavePerEU)
    _deepgemm_fp8_paged_mqa_logits(
        out_logits, q_fp8, kv_cache, weights, context_lens, kv_indices, max_model_len,
        Preshuffle, KVBlockSize, SplitKV, clean_logits,
    )  # fmt: skip


def paged_mqa_logits(
    q_fp8: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    out_logits: torch.Tensor,
    context_lens: torch.Tensor,
    kv_indices: torch.Tensor,
    max_model_len: int,
    Preshuffle: bool = False,
    KVBlockSize: int = 1,
) -> None:
    """`deepgemm_fp8_paged_mqa_logits`, but the columns past a row's end are left alone."""
    _deepgemm_fp8_paged_mqa_logits(
        out_logits, q_fp8, kv_cache, weights, context_lens, kv_indices, max_model_len,
        Preshuffle, KVBlockSize, None, False,
    )  # fmt: skip


@operator("out")
def _deepgemm_fp8_paged_mqa_logits(
    out: torch.Tensor,
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    kv_indices: torch.Tensor,
    max_model_len: int,
    shuffled: bool,
    block_size: int,
    split_kv: int | None,
    clean: bool,
) -> None:
    check_tensor("q_fp8", q, ("batch", "next_n", "heads", "head_dim"), FP8_BY_DTYPE)
    rows = decode_rows(q, "kv_indices", kv_indices, context_lens)
    cache = wrap_index_cache(kv_cache, q.shape[3], shuffled, flavour=q.dtype)
    check_choice("KVBlockSize", block_size, [cache.layout.block_size])
    width = check_int("max_model_len", max_model_len, 0, MAX_CONTEXT)
    q = q.flatten(0, 1)
    score(out, q, None, weights, cache, rows, width, clean, split_kv, keys_name="max_model_len")


@operator("out_qk")
def deepgemm_fp8_paged_mqa_logits_stage1(
    q_fp8: torch.Tensor,
    kv_cache_fp8: torch.Tensor,
    weights: torch.Tensor,
    out_qk: torch.Tensor,
    context_lens: torch.Tensor,
    kv_indices: torch.Tensor,
    max_model_len: int,
    ChunkQ: int = 64,
    ChunkK: int = 256,
    TotalCuCount: int | None = None,
    WavePerEU: int = 2,
) -> None:
    """Each head's term of the logits, in `out_qk` `[heads, rows, max_model_len]`. Plain cache only.

    It reads the keys once for each head, so `paged_mqa_logits` is far faster than this and a sum.
    """
    check_shape("q_fp8", q_fp8.shape, ("batch", "next_n", "heads", "head_dim"))
    batch, next_n, heads, _ = q_fp8.shape
    check_tensor("weights", weights, (batch * next_n, heads), FLOAT_DTYPES)
    check_output("out_qk", out_qk, (heads, batch * next_n, "width"), [torch.float32], q_fp8.device)
    block_size = check_count("the block size of kv_cache_fp8", kv_cache_fp8.shape[1:2].numel())
    for out, q, weight in zip(out_qk, q_fp8.split(1, 2), weights.split(1, 1), strict=True):
        _deepgemm_fp8_paged_mqa_logits(
            out, q, kv_cache_fp8, weight, context_lens, kv_indices, max_model_len,
            False, block_size, None, True,
        )  # fmt: skip


def fp8_mqa_logits(
    Q: torch.Tensor,
    KV: torch.Tensor,
    kv_scales: torch.Tensor,
    weights: torch.Tensor,
    cu_starts: torch.Tensor,
    cu_ends: torch.Tensor,
    clean_logits: bool = True,
) -> torch.Tensor:
    """Scores row r of `Q` `[rows, heads, head_dim]` against `KV[cu_starts[r]:cu_ends[r]]`.

    Returns float32 `[rows, keys]`. The other columns are -inf if `clean_logits`, else undefined.
    """
    check_tensor("Q", Q, ("rows", "heads", "head_dim"), FP8_BY_DTYPE)
    check_tensor("KV", KV, ("keys", Q.shape[2]), FP8_BY_DTYPE)
    out = new_logits(Q, Q.shape[0], KV.shape[0])
    ragged_logits(out, Q, None, KV, kv_scales, weights, cu_starts, cu_ends, clean_logits, False)
    return out


def flydsl_fp8_mqa_logits(
    Q: torch.Tensor,
    KV: torch.Tensor,
    kv_scales: torch.Tensor,
    weights: torch.Tensor,
    cu_starts: torch.Tensor,
    cu_ends: torch.Tensor,
    clean_logits: bool = True,
    stream: torch.cuda.Stream | None = None,
    variant: str | None = None,
) -> torch.Tensor:
    """`fp8_mqa_logits`, on a stream of the caller's choice. `variant` is not needed."""
    with on_stream(stream, Q.device):
        bounds = cu_starts.flatten(), cu_ends.flatten()
        return fp8_mqa_logits(Q, KV, kv_scales.flatten(), weights.flatten(1), *bounds, clean_logits)


@operator("out")
def ragged_logits(
    out: torch.Tensor,
    q: torch.Tensor,
    q_scales: torch.Tensor | None,
    keys: torch.Tensor,
    key_scales: torch.Tensor,
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    clean: bool,
    is_relative: bool,
) -> None:
    """Ranges are clamped to the keys. If `is_relative`, a row's first key goes in column 0."""
    cache = IndexCache.contiguous(
        keys, key_scales.squeeze(1) if key_scales.ndim == 2 else key_scales
    )
    starts, ends = (
        indices_on(q.device, name, bound, (len(q),))
        for name, bound in (("cu_starts", starts), ("cu_ends", ends))
    )
    rows, width = DeviceRows.contiguous(starts, ends, len(keys)), out.shape[1]
    score(
        out, q, q_scales, weights, cache, rows, width, clean,
        clamps_ranges=True, relative_width=width * is_relative,
    )  # fmt: skip
