"""Dense latent attention over page lists laid end to end, as in `aiter.mla`."""

from numbers import Real

import torch

from mqa_kernels.aiter.arguments import INT32_MAX, check_count, check_unset, indices_on, leading
from mqa_kernels.aiter.latent_arguments import filling, latent_scoring, wrap_latent_cache
from mqa_kernels.aiter.packed_batch import PackedBatch, plan_packed
from mqa_kernels.checks import check_choice, check_int, check_shape
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.latent.call import Results
from mqa_kernels.latent.dense import dense_into
from mqa_kernels.operators import operator


def mla_decode_fwd(
    q: torch.Tensor,
    kv_buffer: torch.Tensor,
    o: torch.Tensor,
    qo_indptr: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_last_page_lens: torch.Tensor | None,
    max_seqlen_q: int,
    page_size: int = 1,
    nhead_kv: int = 1,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
    num_kv_splits_indptr: torch.Tensor | None = None,
    work_meta_data: torch.Tensor | None = None,
    work_indptr: torch.Tensor | None = None,
    work_info_set: torch.Tensor | None = None,
    reduce_indptr: torch.Tensor | None = None,
    reduce_final_map: torch.Tensor | None = None,
    reduce_partial_map: torch.Tensor | None = None,
    q_scale: torch.Tensor | None = None,
    kv_scale: torch.Tensor | None = None,
    intra_batch_mode: bool = False,
    return_logits: bool = False,
    return_lse: bool = False,
    g_kv_indptr: torch.Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    causal: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attends `q` `[tokens, heads, 576]` into `o`. Returns `o` and the log-sum-exp.

    The call balances its own work, so the split, work and reduce arguments are never read.

    Args:
        kv_buffer: `[pages, page_size, 1, 576]`.
        qo_indptr: sequence b owns the rows from `qo_indptr[b]` up to `qo_indptr[b + 1]`. Rows past
            the last sequence become 0.
        kv_indptr: likewise its entries of `kv_indices`, which are pages.
        kv_last_page_lens: the keys in each sequence's last page. Not read at a page size of 1.
        g_kv_indptr: with `cp_world_size` W above 1, the offsets of the whole sequences. Key j here
            is their key `j * W + cp_rank`.
    """
    check_unset("return_logits", return_logits, "partial results are not returned")
    check_choice("nhead_kv", nhead_kv, [1])
    lse = _new_lse(q, logit_cap)
    _mla_decode_fwd(
        o, lse, q, kv_buffer, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, max_seqlen_q,
        page_size, sm_scale, q_scale, kv_scale, g_kv_indptr, cp_world_size, cp_rank, bool(causal),
    )  # fmt: skip
    return o, lse


def mla_prefill_fwd(
    q: torch.Tensor,
    kv_buffer: torch.Tensor,
    o: torch.Tensor,
    qo_indptr: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_last_page_lens: torch.Tensor | None,
    max_seqlen_q: int,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """As a causal `mla_decode_fwd`, but the log-sum-exp is `[tokens, 1, heads, 1]`."""
    lse = _new_lse(q, logit_cap)
    _mla_decode_fwd(
        o, lse, q, kv_buffer, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, max_seqlen_q,
        None, sm_scale, None, None, None, 1, 0, True,
    )  # fmt: skip
    return o, lse[:, None, :, None]


def _new_lse(q: torch.Tensor, logit_cap: float) -> torch.Tensor:
    if not isinstance(logit_cap, Real) or float(logit_cap) > 0:
        raise InvalidArgument(f"logit_cap is {logit_cap!r}; as in AITER, it must be 0 or less")
    return q.new_empty(q.shape[:2], dtype=torch.float32)


@operator("o", "lse")
def _mla_decode_fwd(
    o: torch.Tensor,
    lse: torch.Tensor,
    q: torch.Tensor,
    kv_buffer: torch.Tensor,
    qo_indptr: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_last_page_lens: torch.Tensor | None,
    max_seqlen_q: int,
    page_size: int | None,
    sm_scale: float | None,
    q_scale: torch.Tensor | None,
    kv_scale: torch.Tensor | None,
    g_kv_indptr: torch.Tensor | None,
    cp_world_size: int,
    cp_rank: int,
    causal: bool,
) -> None:
    check_shape("q", q.shape, ("tokens", "heads", "head_dim"))
    check_shape("kv_buffer", kv_buffer.shape, ("pages", page_size or "page_size", 1, "width"))
    cache = wrap_latent_cache("kv_buffer", kv_buffer, q)
    has_pages = cache.layout.block_size > 1
    if has_pages and cache.device.arch == "gfx1250":
        raise InvalidArgument(
            f"the page size is {cache.layout.block_size}; on gfx1250 it must be 1, because larger "
            "pages there have AITER's segmented layout, which is not supported"
        )
    check_int("cp_rank", cp_rank, 0, check_count("cp_world_size", cp_world_size) - 1)
    is_sharded = causal and cp_world_size > 1

    def leading_indices(name: str, tensor: torch.Tensor | None, size: int | None) -> torch.Tensor:
        if tensor is None:
            raise InvalidArgument(f"{name} is None; this call needs it")
        tensor = indices_on(q.device, name, tensor, ("entries",))
        return (tensor if size is None else leading(name, tensor, size)).contiguous()

    # SGLang passes either buffer of offsets whole, and only the other one cut to the batch.
    size = max(1, min(qo_indptr.numel(), kv_indptr.numel()))
    batch = PackedBatch(
        num_rows=len(q),
        max_seqlen_q=check_int("max_seqlen_q", max_seqlen_q, 0, INT32_MAX),
        qo_indptr=leading_indices("qo_indptr", qo_indptr, size),
        kv_indptr=leading_indices("kv_indptr", kv_indptr, size),
        kv_indices=leading_indices("kv_indices", kv_indices, None),
        last_page_lens=(
            leading_indices("kv_last_page_lens", kv_last_page_lens, size - 1) if has_pages else None
        ),
        is_causal=causal,
        global_indptr=leading_indices("g_kv_indptr", g_kv_indptr, size) if is_sharded else None,
        world_size=cp_world_size,
        rank=cp_rank,
    )
    scoring = latent_scoring(q, cache, sm_scale, q_scale=q_scale, kv_scale=kv_scale)
    with filling("o", o, q) as out:
        plan, tables = plan_packed(batch, cache, q.shape[1])
        dense_into(Results(out, lse), q, cache, plan, scoring, tables=tables)
