"""FlashMLA's latent attention, under its names and signatures, over this library's kernels.

No call waits for the device. Each plans for itself, so its metadata is never read, and a captured
graph stays right when the lengths change.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from mqa_kernels.aiter.arguments import indices_on, leading
from mqa_kernels.aiter.latent_arguments import (
    check_paired,
    filling,
    latent_scoring,
    new_results,
    wrap_latent_cache,
)
from mqa_kernels.checks import check_choice, check_shape
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.latent_layout import VALUE_DIM
from mqa_kernels.latent.cache import LatentCache
from mqa_kernels.latent.call import Results
from mqa_kernels.latent.dense import dense_into
from mqa_kernels.latent.key_list import KeyList
from mqa_kernels.latent.plan import plan_latent
from mqa_kernels.latent.sparse import sparse_into
from mqa_kernels.operators import operator
from mqa_kernels.planning.device_rows import DeviceRows

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
]

_TOKEN_BYTES = {"V32": 656, "V4": 584}


@dataclass
class FlashMLASchedMeta:
    """FlashMLA's fields, which engines set and reset."""

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: torch.Tensor | None = None
    num_splits: torch.Tensor | None = None


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """As in FlashMLA, the arguments are ignored."""
    return FlashMLASchedMeta(), None


def get_mla_decoding_metadata(
    seqlens_k: torch.Tensor,
    num_q_tokens_per_head_k: int,
    h_k: int,
    h_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    use_legacy: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Two tensors that fit the buffers which engines keep. Their contents are undefined."""
    splits = seqlens_k.new_empty(seqlens_k.shape[0] + 1, dtype=torch.int32)
    return splits.new_empty((1, 8)), splits


def flash_mla_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | torch.Tensor | None,
    num_splits: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = False,
    indices: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
    extra_k_cache: torch.Tensor | None = None,
    extra_indices_in_kvcache: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    extra_topk_length: torch.Tensor | None = None,
    *,
    out: torch.Tensor | None = None,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
    kv_format: str | None = None,
    descale_q: torch.Tensor | None = None,
    descale_k: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attends `q` `[batch, n, heads, head_dim]` to all of each sequence's keys, or to `indices`.

    Returns the output `[batch, n, heads, 512]`, and the log-sum-exp `[batch, heads, n]`. That
    leaves the sink out, and is +inf for a row with no key.

    Args:
        k_cache: `[num_blocks, block_size, 1, width]`. Its dtype and width give its format, so
            `is_fp8_kvcache` is not needed.
        indices: slots `[batch, n, k]`, or -1. With them, the table and the lengths are not read.
        topk_length: `[batch]`. Only so many of a row's indices count.
        enable_batch_invariant: no row is split, so its result does not depend on the others.
    """
    check_choice("head_dim_v", head_dim_v, [VALUE_DIM])
    out, lse = new_results(q, out)
    _flash_mla_with_kvcache(
        out, lse, q, k_cache, block_table, cache_seqlens, softmax_scale, bool(causal), attn_sink,
        indices, topk_length, extra_k_cache, extra_indices_in_kvcache, extra_topk_length,
        1 if enable_batch_invariant else None, kv_format, descale_q, descale_k,
    )  # fmt: skip
    return out, lse.mT


@operator("out", "lse")
def _flash_mla_with_kvcache(
    out: torch.Tensor,
    lse: torch.Tensor,
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    attn_sink: torch.Tensor | None,
    indices: torch.Tensor | None,
    topk_length: torch.Tensor | None,
    extra_k_cache: torch.Tensor | None,
    extra_indices: torch.Tensor | None,
    extra_topk_length: torch.Tensor | None,
    split_kv: int | None,
    kv_format: str | None,
    descale_q: torch.Tensor | None,
    descale_k: torch.Tensor | None,
) -> None:
    check_shape("q", q.shape, ("batch", "n", "heads", "head_dim"))
    check_choice("kv_format", kv_format, [None, *_TOKEN_BYTES])
    width = _TOKEN_BYTES[kv_format] if kv_format else "width"
    check_shape("k_cache", k_cache.shape, ("num_blocks", "block_size", 1, width))
    check_paired(extra_k_cache=extra_k_cache, extra_indices_in_kvcache=extra_indices)
    if extra_topk_length is not None:
        check_paired(extra_topk_length=extra_topk_length, extra_k_cache=extra_k_cache)
    cache, rows = wrap_latent_cache("k_cache", k_cache, q), q.flatten(0, 1)
    descales = {"descale_q": descale_q, "descale_k": descale_k}
    scoring = latent_scoring(q, cache, softmax_scale, attn_sink, **descales)

    with filling("out", out, q) as target:
        results = Results.for_queries(rows, target)._replace(key_lse=lse.flatten(0, 1))
        if indices is None:
            if topk_length is not None or extra_k_cache is not None:
                raise InvalidArgument("indices is None; topk_length and extra_k_cache need them")
            batch = _dense_rows(q, block_table, cache_seqlens, causal)
            plan = plan_latent(cache, batch, heads=q.shape[2], split_kv=split_kv)
            dense_into(results, rows, cache, plan, scoring)
        else:
            check_choice("causal, with indices,", causal, [False])
            lists = [_listed("", q, cache, indices, topk_length)]
            if extra_k_cache is not None and extra_indices is not None:
                extra_cache = wrap_latent_cache("extra_k_cache", extra_k_cache, q)
                lists.append(_listed("extra_", q, extra_cache, extra_indices, extra_topk_length))
            sparse_into(results, rows, lists, scoring, split_kv)


def _dense_rows(
    q: torch.Tensor, block_table: torch.Tensor | None, lens: torch.Tensor | None, causal: bool
) -> DeviceRows:
    if block_table is None or lens is None:
        raise InvalidArgument("block_table or cache_seqlens is None; without indices both are read")
    batch, n = q.shape[:2]
    tables = leading("block_table", indices_on(q.device, "block_table", block_table), batch)
    lens = indices_on(q.device, "cache_seqlens", lens, (batch,))
    ends = lens if causal or n == 1 else lens[:, None].expand(batch, n)
    return DeviceRows.decode(tables, ends, batch * n)


def _listed(
    prefix: str,
    q: torch.Tensor,
    cache: LatentCache,
    indices: torch.Tensor,
    lengths: torch.Tensor | None,
) -> KeyList:
    indices = indices_on(q.device, f"{prefix}indices", indices, (*q.shape[:2], "k"))
    if lengths is not None:
        lengths = indices_on(q.device, f"{prefix}topk_length", lengths, (len(q),))
    return KeyList(cache, indices.flatten(0, 1), lengths=lengths)


def flash_mla_sparse_fwd(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    *,
    out: torch.Tensor | None = None,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Attends `q` `[tokens, heads, head_dim]` to rows of `kv` `[keys, 1, head_dim]`.

    Returns the output, the largest score and the log-sum-exp. The last two are `[tokens, heads]`.

    Args:
        indices: `[tokens, 1, k]`. Any that is outside `kv` is skipped.
        return_log2_lse: True gives the last two in base 2, and False gives None for them.
    """
    check_choice("d_v", d_v, [VALUE_DIM])
    out, lse = new_results(q, out)
    peaks = None if return_log2_lse is False else torch.empty_like(lse)
    _flash_mla_sparse_fwd(out, lse, peaks, q, kv, indices, sm_scale, attn_sink, topk_length)
    if peaks is None:
        return out, None, None
    return (out, peaks / math.log(2), lse / math.log(2)) if return_log2_lse else (out, peaks, lse)


@operator("out", "lse", "peaks")
def _flash_mla_sparse_fwd(
    out: torch.Tensor,
    lse: torch.Tensor,
    peaks: torch.Tensor | None,
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    attn_sink: torch.Tensor | None,
    topk_length: torch.Tensor | None,
) -> None:
    check_shape("q", q.shape, ("tokens", "heads", "head_dim"))
    check_shape("kv", kv.shape, ("keys", 1, "head_dim"))
    cache = wrap_latent_cache("kv", kv, q)
    keys = replace(_listed("", q[:, None], cache, indices, topk_length), skips_outside=True)
    with filling("out", out, q) as target:
        results = Results.for_queries(q, target)._replace(key_lse=lse, peaks=peaks)
        sparse_into(results, q, [keys], latent_scoring(q, cache, sm_scale, attn_sink))
