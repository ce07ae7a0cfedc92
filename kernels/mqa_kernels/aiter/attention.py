"""Causal attention over a paged KV cache."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from mqa_kernels.aiter.arguments import (
    INT32_MAX,
    check_count,
    check_output,
    check_unset,
    indices_on,
    leading,
    scalar,
)
from mqa_kernels.aiter.kv_cache import with_token_scales, wrap_kv_cache
from mqa_kernels.attention.attend import attend_into
from mqa_kernels.attention.cache import KVCache
from mqa_kernels.attention.plan import AttentionPlan, attention_spec
from mqa_kernels.attention.scoring import Scoring
from mqa_kernels.checks import (
    FLOAT_DTYPES,
    check_choice,
    check_int,
    check_same_device,
    check_tensor,
    holds_one,
)
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.floats import FP8_BY_DTYPE
from mqa_kernels.formats.kv_layout import KVOrder
from mqa_kernels.operators import operator
from mqa_kernels.planning.device_rows import DeviceRows

_DTYPES = (*FLOAT_DTYPES, *FP8_BY_DTYPE)


def unified_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    max_seqlen_q: int,
    seqused_k: torch.Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: Sequence[int],
    block_table: torch.Tensor,
    softcap: float,
    q_descale: torch.Tensor | None,
    k_descale: torch.Tensor | None,
    v_descale: torch.Tensor | None,
    q_scales: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    output_scale: torch.Tensor | None = None,
    qq_bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    shuffled_kv_cache: bool = False,
    skip_reduce: bool = False,
) -> torch.Tensor:
    """Attends `q` `[tokens, heads, head_dim]`, prefill and decode alike. Fills and returns `out`.

    A query sees `window_size[0] + 1` keys, its own among them, or all if that is not positive.
    If `max_seqlen_q` is 1, token b belongs to sequence b. Rows past the last sequence are left.
    """
    check_choice("causal", causal, [True])
    check_unset("qq_bias", qq_bias, "a bias among the new tokens is not supported")
    check_unset("skip_reduce", skip_reduce, "partial results are not returned")
    check_unset("q_scales", q_scales, "NVFP4 is not supported")
    check_choice("the length of window_size", len(window_size), [2])
    _unified_attention(
        out, q, k, v, cu_seqlens_q, max_seqlen_q, seqused_k, block_table, window_size[0],
        softmax_scale, softcap, q_descale, k_descale, v_descale, output_scale, alibi_slopes, sinks,
        shuffled_kv_cache,
    )  # fmt: skip
    return out


@operator("out")
def _unified_attention(
    out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    max_seqlen_q: int,
    seqused_k: torch.Tensor,
    block_table: torch.Tensor,
    left: int,
    softmax_scale: float,
    softcap: float,
    q_descale: torch.Tensor | None,
    k_descale: torch.Tensor | None,
    v_descale: torch.Tensor | None,
    output_scale: torch.Tensor | None,
    alibi_slopes: torch.Tensor | None,
    sinks: torch.Tensor | None,
    is_shuffled: bool,
) -> None:
    if torch.uint8 in (q.dtype, k.dtype, v.dtype):
        raise InvalidArgument(
            "q, k or v is uint8, which means NVFP4 and is not supported; view FP8 bytes as FP8"
        )
    check_tensor("q", q, ("tokens", "heads", "head_dim"), _DTYPES)
    cache = wrap_kv_cache(k, v, "shuffled" if is_shuffled else "plain")
    check_output("out", out, (*q.shape[:2], cache.layout.value_dim), _DTYPES, q.device)
    check_int("window_size[0]", left, -INT32_MAX, INT32_MAX - 1)

    lens = indices_on(q.device, "seqused_k", seqused_k, ("batch",))
    tables = leading("block_table", indices_on(q.device, "block_table", block_table), len(lens))
    offsets = leading(
        "cu_seqlens_q", indices_on(q.device, "cu_seqlens_q", cu_seqlens_q), len(lens) + 1
    )
    if max_seqlen_q == 1 or not len(lens):
        count = min(len(lens), len(q))
        rows, q, out = DeviceRows.decode(tables[:count], lens[:count]), q[:count], out[:count]
    else:
        rows = DeviceRows.prefill(tables, lens, offsets, len(q), int(max_seqlen_q) or None)
    v_factor = scalar("v_descale", v_descale)
    if output_scale is not None:
        v_factor = v_factor / scalar("output_scale", output_scale)
    scoring = Scoring(
        softmax_scale=softmax_scale,
        softcap=softcap,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        q_descale=scalar("q_descale", q_descale),
        k_descale=scalar("k_descale", k_descale),
        v_descale=v_factor,
    )
    _attend(out, q, cache, rows, left + 1 if left >= 0 else None, scoring)


@operator("output")
def pa_decode_gluon(
    output: torch.Tensor,
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    context_lengths: torch.Tensor,
    block_tables: torch.Tensor,
    softmax_scale: float,
    query_length: int,
    max_context_partition_num: int,
    context_partition_size: int = 256,
    compute_type: torch.dtype = torch.bfloat16,
    query_scale: torch.Tensor | None = None,
    key_scale: torch.Tensor | None = None,
    value_scale: torch.Tensor | None = None,
    exp_sums: torch.Tensor | None = None,
    max_logits: torch.Tensor | None = None,
    temporary_output: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    sliding_window: int = 0,
    ps: bool = True,
) -> None:
    """Attends `query` `[batch * query_length, heads, head_dim]` into `output`.

    `max_context_partition_num`, `compute_type` and the three scratch buffers are not needed.

    Args:
        query_scale: one element, or `[rows, heads, 1]`.
        key_scale, value_scale: one element each, or `[num_blocks, kv_heads, block_size, 1]`.
        sliding_window: as in AITER, a query sees `sliding_window - query_length` keys. Without
            `ps`, and with blocks no longer than `context_partition_size`, it sees `sliding_window`.
    """
    check_unset("alibi_slopes", alibi_slopes, "AITER ignores it here, so call unified_attention")
    num_rows = len(block_tables) * check_count("query_length", query_length)
    check_tensor("query", query, (num_rows, "heads", "head_dim"), _DTYPES)
    heads = query.shape[1]
    order: KVOrder = "shuffled" if value_cache.ndim == 5 else "shuffled_keys"
    cache = wrap_kv_cache(key_cache, value_cache, order)
    check_output(
        "output", output, (num_rows, heads, cache.layout.value_dim), FLOAT_DTYPES, query.device
    )

    if query_scale is not None and not holds_one(query_scale):
        check_tensor("query_scale", query_scale, (num_rows, heads, 1), [torch.float32])
        check_same_device(query.device, query_scale=query_scale)
        query, query_scale = query.float() * query_scale, None
    if (
        key_scale is not None
        and value_scale is not None
        and not (holds_one(key_scale) and holds_one(value_scale))
    ):
        key_scale = _token_scales("key_scale", key_scale, cache)
        value_scale = _token_scales("value_scale", value_scale, cache)
        cache = with_token_scales(cache, key_scale, value_scale)
        key_scale = value_scale = None
    scoring = Scoring(
        softmax_scale=softmax_scale,
        sinks=sinks,
        q_descale=scalar("query_scale", query_scale),
        k_descale=scalar("key_scale", key_scale),
        v_descale=scalar("value_scale", value_scale),
    )

    # All but one of AITER's kernels start the window as if the queries followed the context.
    exact = not ps and cache.layout.block_size <= context_partition_size
    window = _decode_window(sliding_window, lost_keys=0 if exact else query_length)
    tables = indices_on(query.device, "block_tables", block_tables)
    rows = DeviceRows.decode(
        tables, indices_on(query.device, "context_lengths", context_lengths), num_rows
    )
    _attend(output, query, cache, rows, window, scoring)


def _token_scales(name: str, scales: torch.Tensor, cache: KVCache) -> torch.Tensor:
    blocks, heads, size = cache.num_blocks, cache.layout.kv_heads, cache.layout.block_size
    if heads == 1 and scales.ndim == 4:  # A cache whose heads were folded into its blocks.
        scales = scales.flatten(0, 1)[:, None]
    check_tensor(name, scales, ("num_blocks", heads, size, 1), [torch.float32])
    return leading(name, scales, blocks)[..., 0].contiguous()


def _decode_window(sliding_window: int, lost_keys: int) -> int | None:
    if check_int("sliding_window", sliding_window, -INT32_MAX, INT32_MAX) <= 0:
        return None
    if sliding_window <= lost_keys:
        raise InvalidArgument(
            f"sliding_window is {sliding_window}, which shows a query no key; "
            f"it must be 0 or above query_length, {lost_keys}"
        )
    return sliding_window - lost_keys


def _attend(
    out: torch.Tensor,
    q: torch.Tensor,
    cache: KVCache,
    rows: DeviceRows,
    window: int | None,
    scoring: Scoring,
) -> None:
    """The kernels write contiguous floats. Any other output goes by a copy."""
    spec = attention_spec(cache, rows, q.shape[1], window, "unified")
    plan = AttentionPlan.of(replace(spec, batch=replace(spec.batch, skips_padding=True)), rows)
    fp8 = FP8_BY_DTYPE.get(out.dtype)
    target = out.float().contiguous() if fp8 else out.contiguous()
    attend_into(target, q.new_empty(q.shape[:2], dtype=torch.float32), q, cache, plan, scoring)
    if fp8:
        out.view(torch.uint8).copy_(fp8.encode(target))
    elif target is not out:
        out.copy_(target)
