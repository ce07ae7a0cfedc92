"""DeepGEMM's MQA logits, under its names and signatures, over this library's kernels.

No call waits for the device. Each plans for itself, so a `schedule_meta` is never read.
"""

from typing import Any, TypeAlias

import torch

from mqa_kernels.aiter.arguments import current_units
from mqa_kernels.aiter.fp8_logits import ragged_logits
from mqa_kernels.aiter.index_cache import wrap_index_cache
from mqa_kernels.aiter.logits import decode_rows, new_logits, score
from mqa_kernels.checks import check_choice, check_int, check_tensor
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.floats import FP8_BY_DTYPE
from mqa_kernels.operators import operator
from mqa_kernels.planning.rows import MAX_CONTEXT

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
]

Quantised: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor | None]
"""Values and their scales. FP4 is int8, two codes to a byte, with four scales in an int32."""

_FP4_DTYPES = (torch.int8, torch.uint8)


def get_num_sms() -> int:
    return current_units()


def get_paged_mqa_logits_metadata(
    context_lens: torch.Tensor, block_kv: int, num_sms: int, indices: torch.Tensor | None = None
) -> torch.Tensor:
    """A `schedule_meta` of the shape that engines keep a buffer for. Its contents are undefined."""
    return context_lens.new_empty((num_sms + 1, 2), dtype=torch.int32)


def fp8_paged_mqa_logits(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule_meta: torch.Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """Scores `q` `[batch, next_n, heads, head_dim]`. Returns float32 `[rows, max_context_len]`.

    Args:
        kv_cache: uint8 `[num_blocks, block_size, 1, head_dim + 4]`, in the flavour of `q`.
        context_lens: each row's end `[batch, next_n]`, or `[batch]`, counting the new tokens.
        clean_logits: set the columns past a row's end to -inf. Otherwise they are undefined.
        indices: not needed. Rows with equal tables share their keys without it.
    """
    return fp8_fp4_paged_mqa_logits(
        q, kv_cache, weights, context_lens, block_table, None, max_context_len, clean_logits
    )


def fp8_fp4_paged_mqa_logits(
    q: Quantised,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule_meta: torch.Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype | None = None,
    indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """As `fp8_paged_mqa_logits`, in FP8 or FP4. An FP4 cache is `[..., head_dim / 2 + 4]`.

    `logits_dtype` is float32 by default, or bfloat16 if the weights are.
    """
    values, scales = _unpack("q", q)
    # These checks run at every call, even a replayed one, so the quick form comes first.
    is_width = isinstance(max_context_len, int) and 0 <= max_context_len <= MAX_CONTEXT
    if values.ndim != 4 or not is_width:
        check_tensor("q", values, ("batch", "next_n", "heads", "head_dim"), [values.dtype])
        check_int("max_context_len", max_context_len, 0, MAX_CONTEXT)
    out = new_logits(values, values.shape[0] * values.shape[1], max_context_len)
    _fp8_fp4_paged_mqa_logits(
        out, values, scales, kv_cache, weights, context_lens, block_table, clean_logits
    )
    return _converted(out, logits_dtype, weights)


@operator("out")
def _fp8_fp4_paged_mqa_logits(
    out: torch.Tensor,
    q: torch.Tensor,
    q_scales: torch.Tensor | None,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    clean: bool,
) -> None:
    rows = decode_rows(q, "block_table", block_table, context_lens)
    cache = wrap_index_cache(kv_cache, q.shape[3], False, flavour=q.dtype)
    q, q_scales = q.flatten(0, 1), None if q_scales is None else q_scales.flatten(0, 1)
    score(out, q, q_scales, weights, cache, rows, out.shape[1], clean, keys_name="max_context_len")


def fp8_mqa_logits(
    q: torch.Tensor,
    kv: tuple[torch.Tensor, torch.Tensor],
    weights: torch.Tensor,
    cu_seq_len_k_start: torch.Tensor,
    cu_seq_len_k_end: torch.Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> torch.Tensor:
    """Scores row r of `q` `[rows, heads, head_dim]` against the keys in its range.

    `kv` is FP8 `[keys, head_dim]` and float32 scales `[keys]`. Returns float32 `[rows, keys]`, or
    `[rows, max_seqlen_k]` if that is not 0, with each row's first key in column 0.
    """
    bounds = cu_seq_len_k_start, cu_seq_len_k_end
    return fp8_fp4_mqa_logits(q, kv, weights, *bounds, bool(clean_logits), max_seqlen_k)


def fp8_fp4_mqa_logits(
    q: Quantised,
    kv: tuple[torch.Tensor, torch.Tensor],
    weights: torch.Tensor,
    cu_seq_len_k_start: torch.Tensor,
    cu_seq_len_k_end: torch.Tensor,
    clean_logits: bool | int = True,
    max_seqlen_k: Any = 0,
    logits_dtype: torch.dtype | None = None,
    schedule_meta: torch.Tensor | None = None,
) -> torch.Tensor:
    """As `fp8_mqa_logits`, in FP8 or FP4.

    vLLM's and SGLang's builds of DeepGEMM have no `clean_logits`. So an integer in its place is
    `max_seqlen_k`, and a dtype after it is `logits_dtype`.
    """
    if not isinstance(clean_logits, bool):
        logits_dtype = max_seqlen_k if isinstance(max_seqlen_k, torch.dtype) else logits_dtype
        clean_logits, max_seqlen_k = False, clean_logits
    (values, scales), (keys, key_scales) = _unpack("q", q), _unpack("kv", kv)
    check_tensor("q", values, ("rows", "heads", "head_dim"), [values.dtype])
    if key_scales is None:
        raise InvalidArgument("kv has no scales; it must be a pair of values and scales")
    width = check_int("max_seqlen_k", max_seqlen_k, 0, MAX_CONTEXT) or keys.shape[0]
    out, bounds = new_logits(values, values.shape[0], width), (cu_seq_len_k_start, cu_seq_len_k_end)
    ragged_logits(
        out, values, scales, keys, key_scales, weights, *bounds, clean_logits, max_seqlen_k > 0
    )
    return _converted(out, logits_dtype, weights)


def _unpack(name: str, given: Quantised) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Values, and any scales, in the library's types."""
    values, scales = (given, None) if isinstance(given, torch.Tensor) else given
    if values.dtype in FP8_BY_DTYPE:
        if scales is not None and scales.dtype != torch.float32:
            raise InvalidArgument(
                f"{name} is FP8 with {scales.dtype} scales; they must be float32, not MXFP8"
            )
        return values, scales
    check_choice(f"the dtype of {name}", values.dtype, (*FP8_BY_DTYPE, *_FP4_DTYPES))
    if scales is None:
        raise InvalidArgument(f"{name} has no scales; FP4 needs them")
    check_tensor(f"the scales of {name}", scales, values.shape[:-1], [torch.int32])
    return values.view(torch.uint8), scales.unsqueeze(-1).contiguous().view(torch.uint8)


def _converted(
    logits: torch.Tensor, dtype: torch.dtype | None, weights: torch.Tensor
) -> torch.Tensor:
    if dtype == torch.float32 or (dtype is None and weights.dtype != torch.bfloat16):
        return logits
    check_choice("logits_dtype", dtype or torch.bfloat16, (torch.float32, torch.bfloat16))
    rows, width = logits.shape
    return new_logits(logits, rows, width, torch.bfloat16).copy_(logits)
