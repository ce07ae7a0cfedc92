"""Latent attention over listed slots. -1 is always skipped, whatever `has_invalid` says."""

import torch

from mqa_kernels.aiter.arguments import check_count, check_unset, indices_on, leading, may_read
from mqa_kernels.aiter.latent_arguments import (
    check_paired,
    filling,
    latent_scoring,
    new_results,
    wrap_latent_cache,
    wrap_scaled_pool,
)
from mqa_kernels.checks import check_choice, check_shape
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.latent_layout import ROPE_DIM, VALUE_DIM
from mqa_kernels.latent.cache import LatentCache
from mqa_kernels.latent.call import Results
from mqa_kernels.latent.key_list import KeyList
from mqa_kernels.latent.rotate import rotate
from mqa_kernels.latent.rotation import PAIRS, Rotation, Transform, check_positions, check_transform
from mqa_kernels.latent.sparse import sparse_into
from mqa_kernels.operators import operator
from mqa_kernels.planning.schedule import MAX_SPLIT_KV


def unified_attention_sparse_mla(
    q: torch.Tensor,
    kv: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    max_seqlen_q: int,
    seqused_k: torch.Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    topk_indices: torch.Tensor,
    block_table: torch.Tensor | None,
    kv_lora_rank: int,
) -> None:
    """Attends each row of `q` `[tokens, heads, 576]` to the slots `topk_indices` `[tokens, k]`.

    Those say all, so the lengths and the table are not read.
    """
    check_choice("kv_lora_rank", kv_lora_rank, [VALUE_DIM])
    _attend_slots(*new_results(q, out), q, kv, topk_indices, None, softmax_scale)


def pa_decode_sparse(
    q: torch.Tensor,
    unified_kv: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor,
    attn_sink: torch.Tensor | None,
    softmax_scale: float,
    kv_scales: torch.Tensor | None = None,
    block_h: int | None = None,
    kv_splits: int | None = None,
    has_invalid: bool | None = True,
    skip_reduce: bool | None = False,
    USE_EXP2: bool | None = None,
    *,
    extra_cache: torch.Tensor | None = None,
    extra_indices: torch.Tensor | None = None,
    extra_indptr: torch.Tensor | None = None,
) -> torch.Tensor:
    """Row t of `q` `[tokens, heads, 512]` sees `kv_indices[kv_indptr[t] : kv_indptr[t + 1]]`.

    Args:
        unified_kv: `[slots, 512]`, or blocks `[num_blocks, block_size, 512 or 584]`.
        kv_scales: float32 `[slots, 8]`, for FP8 `[slots, 512]`.
        skip_reduce: the result is finished all the same, as AITER's is with one split.
    """
    check_paired(extra_cache=extra_cache, extra_indices=extra_indices, extra_indptr=extra_indptr)
    out, lse = new_results(q, None)
    _attend_slots(
        out, lse, q, unified_kv, kv_indices, kv_indptr, softmax_scale, attn_sink,
        extra_cache, extra_indices, extra_indptr, kv_splits, kv_scales,
    )  # fmt: skip
    return out


def pa_prefill_sparse(
    q: torch.Tensor,
    unified_kv: torch.Tensor,
    kv_indices_prefix: torch.Tensor,
    kv_indptr_prefix: torch.Tensor,
    kv: torch.Tensor | None,
    kv_indices_extend: torch.Tensor | None,
    kv_indptr_extend: torch.Tensor | None,
    attn_sink: torch.Tensor | None,
    softmax_scale: float,
    has_invalid: bool | None = None,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """As `pa_decode_sparse`, with this step's keys `kv` `[keys, 512]` as the second source."""
    check_paired(kv=kv, kv_indices_extend=kv_indices_extend, kv_indptr_extend=kv_indptr_extend)
    out, lse = new_results(q, out)
    _attend_slots(
        out, lse, q, unified_kv, kv_indices_prefix, kv_indptr_prefix, softmax_scale, attn_sink,
        kv, kv_indices_extend, kv_indptr_extend,
    )  # fmt: skip
    return out


def sparse_mla_fwd(
    q: torch.Tensor,
    kv_buffer: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    softmax_scale: float,
    *,
    kv_scale: torch.Tensor | None = None,
    kv_lora_rank: int = 512,
    qk_rope_head_dim: int = 64,
    kv_splits: int | None = None,
    has_invalid: bool = False,
    dot_precision: str = "bf16",
    q_scale: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    attn_sink: torch.Tensor | None = None,
    extra_kv: torch.Tensor | None = None,
    extra_indptr: torch.Tensor | None = None,
    extra_indices: torch.Tensor | None = None,
    inv_rope_positions: torch.Tensor | None = None,
    inv_rope_cos_sin_cache: torch.Tensor | None = None,
    out_mxfp8: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """As `pa_decode_sparse`, over any latent cache. Its last dimension and dtype give its format.

    Returns the output, and with `return_lse` the log-sum-exp `[tokens, heads]`, sink included.
    With `inv_rope_positions` `[tokens]`, the output's last 64 elements are rotated back, in
    interleaved pairs. `inv_rope_cos_sin_cache` is `[max_positions, 64]`: cosines, then sines.
    """
    check_choice("kv_lora_rank", kv_lora_rank, [VALUE_DIM])
    check_choice("qk_rope_head_dim", qk_rope_head_dim, [0, 64])
    check_choice("dot_precision", dot_precision, ["bf16", "fp8"])
    check_paired(extra_kv=extra_kv, extra_indices=extra_indices, extra_indptr=extra_indptr)
    check_unset("out_mxfp8", out_mxfp8, "an MXFP8 output is not supported")
    out, lse = new_results(q, out)
    _attend_slots(
        out, lse, q, kv_buffer, kv_indices, kv_indptr, softmax_scale, attn_sink,
        extra_kv, extra_indices, extra_indptr, kv_splits, None, q_scale, kv_scale,
        inv_rope_positions, inv_rope_cos_sin_cache,
    )  # fmt: skip
    return out, lse if return_lse else None


@operator("out", "lse")
def _attend_slots(
    out: torch.Tensor,
    lse: torch.Tensor,
    q: torch.Tensor,
    kv: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor | None,
    softmax_scale: float,
    attn_sink: torch.Tensor | None = None,
    extra_kv: torch.Tensor | None = None,
    extra_indices: torch.Tensor | None = None,
    extra_indptr: torch.Tensor | None = None,
    kv_splits: int | None = None,
    kv_scales: torch.Tensor | None = None,
    q_scale: torch.Tensor | None = None,
    kv_scale: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    cos_sin: torch.Tensor | None = None,
) -> None:
    check_shape("q", q.shape, ("tokens", "heads", "head_dim"))
    if kv_scales is None:
        cache = wrap_latent_cache("the cache", kv, q)
    else:
        cache = wrap_scaled_pool(kv, kv_scales)
    lists = [_listed("kv", q, cache, kv_indices, kv_indptr)]
    if extra_kv is not None and extra_indices is not None:
        extra_cache = wrap_latent_cache("the second cache", extra_kv, q)
        lists.append(_listed("extra", q, extra_cache, extra_indices, extra_indptr))
    if kv_splits is not None:
        kv_splits = min(check_count("kv_splits", kv_splits), MAX_SPLIT_KV)
    scoring = latent_scoring(q, cache, softmax_scale, attn_sink, q_scale=q_scale, kv_scale=kv_scale)
    rotation = None if positions is None else _checked_rotation(q, positions, cos_sin)
    with filling("out", out, q) as target:
        sparse_into(Results(target, lse), q, lists, scoring, kv_splits)
        if rotation is not None:
            rotate(target, rotation, inverse=True, out=target)


def _checked_rotation(
    q: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor | None
) -> Rotation:
    """`rotate` checks it too, but by then the output has been written."""
    if cos_sin is None:
        raise InvalidArgument("inv_rope_cos_sin_cache is None; inv_rope_positions needs it")
    check_shape("inv_rope_cos_sin_cache", cos_sin.shape, ("max_positions", ROPE_DIM))
    rotation = Rotation(positions, cos=cos_sin[:, :PAIRS], sin=cos_sin[:, PAIRS:])
    check_transform(Transform(rotation=rotation), len(q), VALUE_DIM, q.device)
    if may_read(q):
        check_positions(rotation)
    return rotation


def _listed(
    prefix: str,
    q: torch.Tensor,
    cache: LatentCache,
    indices: torch.Tensor,
    indptr: torch.Tensor | None,
) -> KeyList:
    if indptr is not None:
        name = f"{prefix}_indptr"
        indptr = leading(name, indices_on(q.device, name, indptr), len(q) + 1)
    return KeyList(cache, indices_on(q.device, f"{prefix}_indices", indices), offsets=indptr)
