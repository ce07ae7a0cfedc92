"""Dense latent attention through block tables, as in `aiter.ops.triton.attention.mla`.

AITER gives these two the names of the pair in `aiter.mla`, so they need a module of their own.
"""

import math

import torch

from mqa_kernels.aiter.arguments import check_unset, indices_on, leading
from mqa_kernels.aiter.latent_arguments import filling, latent_scoring, wrap_latent_cache
from mqa_kernels.checks import check_choice, check_shape
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.latent_layout import VALUE_DIM
from mqa_kernels.latent.call import Results
from mqa_kernels.latent.dense import dense_into
from mqa_kernels.latent.plan import plan_latent
from mqa_kernels.operators import operator
from mqa_kernels.planning.device_rows import DeviceRows

__all__ = ["mla_decode_fwd", "mla_prefill_fwd"]


def mla_decode_fwd(
    q: torch.Tensor,
    kv_buffer: torch.Tensor,
    out: torch.Tensor | None,
    cu_seqlens_q: torch.Tensor,
    seqused_k: torch.Tensor,
    max_seqlen_kv: int,
    block_tables: torch.Tensor,
    softmax_scale: float,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    causal: bool,
    q_descale: torch.Tensor | None,
    kv_descale: torch.Tensor | None,
    q_scales: torch.Tensor | None = None,
    out_scale: torch.Tensor | None = None,
    shuffled_kv_cache: bool = False,
    skip_reduce: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Attends `q` `[tokens, heads, 576]` to `kv_buffer` `[num_blocks, block_size, 1, 576]`.

    Fills and returns `out`. With `skip_reduce` it returns the partial results of one segment
    instead: the sums `[tokens, heads, 1, 512]`, their base-2 maxima and their weights.
    """
    check_unset("q_scales", q_scales, "NVFP4 is not supported")
    _check_options(q, kv_lora_rank, qk_rope_head_dim, causal, out_scale, shuffled_kv_cache)
    if skip_reduce:
        out = q.new_empty((*q.shape[:2], VALUE_DIM), dtype=torch.float32)
    elif out is None:
        raise InvalidArgument("out is None; it must be a tensor, unless skip_reduce is set")
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    _triton_mla_fwd(
        out, lse, q, kv_buffer, cu_seqlens_q, seqused_k, block_tables, softmax_scale,
        q_descale, kv_descale, True,
    )  # fmt: skip
    if not skip_reduce:
        return out
    return out[:, :, None], lse[..., None] / math.log(2), lse[..., None].isfinite().float()


def mla_prefill_fwd(
    q: torch.Tensor,
    kv_buffer: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    seqused_k: torch.Tensor,
    max_seqlen_kv: int,
    block_tables: torch.Tensor,
    softmax_scale: float,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    causal: bool,
    q_descale: torch.Tensor | None,
    kv_descale: torch.Tensor | None,
    out_scale: torch.Tensor | None = None,
    shuffled_kv_cache: bool = False,
) -> torch.Tensor:
    """As `mla_decode_fwd`, for sequences with unequal numbers of rows."""
    _check_options(q, kv_lora_rank, qk_rope_head_dim, causal, out_scale, shuffled_kv_cache)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    _triton_mla_fwd(
        out, lse, q, kv_buffer, cu_seqlens_q, seqused_k, block_tables, softmax_scale,
        q_descale, kv_descale, False,
    )  # fmt: skip
    return out


def _check_options(
    q: torch.Tensor,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    causal: bool,
    out_scale: torch.Tensor | None,
    shuffled_kv_cache: bool,
) -> None:
    check_choice("kv_lora_rank", kv_lora_rank, [VALUE_DIM])
    check_shape("q", q.shape, ("tokens", "heads", kv_lora_rank + qk_rope_head_dim))
    check_choice("causal", causal, [True])
    check_unset("out_scale", out_scale, "an FP8 output is not supported")
    check_unset("shuffled_kv_cache", shuffled_kv_cache, "a latent cache must be plain")


@operator("out", "lse")
def _triton_mla_fwd(
    out: torch.Tensor,
    lse: torch.Tensor,
    q: torch.Tensor,
    kv_buffer: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    seqused_k: torch.Tensor,
    block_tables: torch.Tensor,
    softmax_scale: float,
    q_descale: torch.Tensor | None,
    kv_descale: torch.Tensor | None,
    is_uniform: bool,
) -> None:
    if kv_buffer.dtype == torch.uint8:
        raise InvalidArgument(
            "kv_buffer is uint8, which means NVFP4 and is not supported; view FP8 bytes as FP8"
        )
    cache = wrap_latent_cache("kv_buffer", kv_buffer, q)
    lens = indices_on(q.device, "seqused_k", seqused_k, ("batch",))
    tables = leading("block_tables", indices_on(q.device, "block_tables", block_tables), len(lens))
    offsets = leading(
        "cu_seqlens_q", indices_on(q.device, "cu_seqlens_q", cu_seqlens_q), len(lens) + 1
    )
    longest = -(-len(q) // max(1, len(lens))) if is_uniform else None
    rows = DeviceRows.prefill(tables, lens, offsets, len(q), longest)
    scoring = latent_scoring(q, cache, softmax_scale, q_descale=q_descale, kv_descale=kv_descale)
    with filling("out", out, q) as target:
        plan = plan_latent(cache, rows, heads=q.shape[1])
        dense_into(Results(target, lse), q, cache, plan, scoring)
