"""MQA logits over FP8 keys, paged or laid end to end."""

import torch

from mqa_kernels.aiter.arguments import check_count, device_with_units
from mqa_kernels.aiter.index_cache import wrap_index_cache
from mqa_kernels.aiter.logits import score
from mqa_kernels.checks import check_choice, check_int, check_shape, check_tensor, host_indices
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.floats import FP8_BY_DTYPE
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.indexer.plan import legacy_split_kv
from mqa_kernels.planning.rows import MAX_CONTEXT, Rows
from mqa_kernels.planning.schedule import MAX_SPLIT_KV, MAX_WORK_ITEMS

_ROW_ALIGNMENT = 256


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
) -> None:
    """Scores `q_fp8` `[batch, next_n, heads, head_dim]` into `out_logits` `[rows, max_model_len]`.

    Args:
        kv_cache: `[num_blocks, KVBlockSize, 1, head_dim + 4]`. Bytes have the flavour of `q_fp8`.
        context_lens: `[batch]`, counting the new tokens, or each row's end `[batch, next_n]`.
        ChunkK: a tuning hint that is not needed.
        VarCtxSchedule: any value selects the balanced schedule.
        SplitKV: pieces to a row. The default comes from `TotalCuCount` and `WavePerEU`.
        clean_logits: set the columns past a row's end to -inf. Otherwise they are left alone.
    """
    _check_split(SplitKV, VarCtxSchedule)
    check_tensor("q_fp8", q_fp8, ("batch", "next_n", "heads", "head_dim"), FP8_BY_DTYPE)
    check_shape("kv_indices", kv_indices.shape, (len(q_fp8), "max_blocks"))
    q = q_fp8.flatten(0, 1)
    cache = wrap_index_cache(kv_cache, q.shape[2], Preshuffle, flavour=q.dtype)
    check_choice("KVBlockSize", KVBlockSize, [cache.layout.block_size])
    rows = Rows.decode(kv_indices, context_lens, len(q))
    width = check_int("max_model_len", max_model_len, rows.longest, MAX_CONTEXT)

    split_kv = None
    if VarCtxSchedule is None:
        wanted = SplitKV or legacy_split_kv(
            device_with_units(q.device, TotalCuCount),
            len(rows),
            shuffled=Preshuffle,
            waves_per_eu=check_count("WavePerEU", WavePerEU),
        )
        # AITER has no upper limit. Every split gives the same bits, so a clamp cannot show.
        split_kv = min(wanted, MAX_SPLIT_KV, max(1, MAX_WORK_ITEMS // max(1, len(rows))))
    score(q, weights, cache, rows, width, out_logits, clean=clean_logits, split_kv=split_kv)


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
    keys = len(KV)
    cache = IndexCache.contiguous(KV, kv_scales.squeeze(1) if kv_scales.ndim == 2 else kv_scales)
    starts = host_indices("cu_starts", cu_starts, (len(Q),)).clip(0, keys)
    ends = host_indices("cu_ends", cu_ends, (len(Q),)).clip(0, keys)
    out = Q.new_empty((len(Q), keys + -keys % _ROW_ALIGNMENT), dtype=torch.float32)[:, :keys]
    score(Q, weights, cache, Rows.contiguous(starts, ends, keys), keys, out, clean=clean_logits)
    return out


def _check_split(split_kv: object, schedule: object) -> None:
    if split_kv is None:
        return
    if schedule is not None:
        raise InvalidArgument(f"SplitKV is {split_kv!r}; it cannot be set with VarCtxSchedule")
    if isinstance(split_kv, bool) or not isinstance(split_kv, int) or split_kv < 1:
        raise InvalidArgument(f"SplitKV is {split_kv!r}; it must be None or a positive int")
