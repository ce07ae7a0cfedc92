"""Attention over listed latent keys, from one cache or two."""

from collections.abc import Sequence
from typing import Any, cast

import torch

from mqa_kernels.backends import choose_backend
from mqa_kernels.checks import check_choice, check_type, checks_wait, with_contiguous_rows
from mqa_kernels.device import Backend
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.latent import backends
from mqa_kernels.latent.call import (
    Results,
    check_latent_queries,
    checked_scoring,
    scoring_from,
    scoring_operands,
)
from mqa_kernels.latent.key_list import KeyList, check_shapes, from_operands, most_keys, operands
from mqa_kernels.latent.plan import SparseLaunch, check_heads, sparse_splits
from mqa_kernels.latent.scoring import LatentScoring
from mqa_kernels.latent.settings import latent_settings
from mqa_kernels.operators import operator
from mqa_kernels.planning.chunks import Pause
from mqa_kernels.planning.schedule import check_split
from mqa_kernels.softmax.results import Attention


def attend_sparse(
    q: torch.Tensor,
    keys: KeyList,
    scoring: LatentScoring,
    *,
    extra_keys: KeyList | None = None,
    split_kv: int | None = None,
    backend: Backend | None = None,
    out: torch.Tensor | None = None,
    between_runs: Pause | None = None,
) -> Attention:
    """Like `attend_latent`, but over listed keys and with no causal mask.

    `extra_keys` join the same softmax, as V4's compressed entries join its window. If `keys` has a
    plan, that gives the split and the back end.
    """
    check_type("keys", keys, KeyList)
    if extra_keys is not None:
        check_type("extra_keys", extra_keys, KeyList)
    check_type("scoring", scoring, LatentScoring)
    results = Results.for_queries(q, out)
    if between_runs is None:
        inputs = (*operands(keys), *operands(extra_keys), *scoring_operands(scoring))
        arguments: tuple[Any, ...] = (*inputs, split_kv, backend)
        _attend_sparse(results.output, results.lse, q, *arguments)
    else:
        lists = [keys] if extra_keys is None else [keys, extra_keys]
        sparse_into(results, q, lists, scoring, split_kv, backend, between_runs)
    return Attention(results.output, results.lse)


@operator("out", "lse")
def _attend_sparse(
    out: torch.Tensor,
    lse: torch.Tensor,
    q: torch.Tensor,
    format: str,
    block_size: int,
    data: torch.Tensor,
    scales: torch.Tensor | None,
    plan_name: str | None,
    buffer: torch.Tensor | None,
    layer_tables: torch.Tensor | None,
    indices: torch.Tensor | None,
    lengths: torch.Tensor | None,
    offsets: torch.Tensor | None,
    skips_outside: bool,
    extra_format: str | None,
    extra_block_size: int | None,
    extra_data: torch.Tensor | None,
    extra_scales: torch.Tensor | None,
    extra_plan_name: str | None,
    extra_buffer: torch.Tensor | None,
    extra_layer_tables: torch.Tensor | None,
    extra_indices: torch.Tensor | None,
    extra_lengths: torch.Tensor | None,
    extra_offsets: torch.Tensor | None,
    extra_skips_outside: bool | None,
    sinks: torch.Tensor | None,
    softmax_scale: float,
    scale_tensor: torch.Tensor | None,
    q_descale: float,
    q_tensor: torch.Tensor | None,
    kv_descale: float,
    kv_tensor: torch.Tensor | None,
    split_kv: int | None,
    backend: str | None,
) -> None:
    keys = from_operands(
        format, block_size, data, scales, plan_name, buffer, layer_tables,
        indices, lengths, offsets, skips_outside,
    )  # fmt: skip
    extra_keys = from_operands(
        extra_format, extra_block_size, extra_data, extra_scales,
        extra_plan_name, extra_buffer, extra_layer_tables,
        extra_indices, extra_lengths, extra_offsets, extra_skips_outside,
    )  # fmt: skip
    scalars = softmax_scale, scale_tensor, q_descale, q_tensor, kv_descale, kv_tensor
    lists, scoring = [x for x in (keys, extra_keys) if x], scoring_from(sinks, *scalars)
    sparse_into(Results(out, lse), q, lists, scoring, split_kv, cast(Backend | None, backend))


def sparse_into(
    results: Results,
    q: torch.Tensor,
    lists: Sequence[KeyList],
    scoring: LatentScoring,
    split_kv: int | None = None,
    backend: Backend | None = None,
    pause: Pause | None = None,
) -> None:
    """`lists` holds one or two."""
    cache = lists[0].cache
    for keys in lists:
        heads = "heads" if keys.plan is None else keys.plan.heads
        check_latent_queries(q, "rows", heads, keys.cache.layout)
        check_shapes(keys, len(q))
    _check_alike(lists[-1], lists[0])
    scoring = checked_scoring(q, scoring, results, cache.data.device)
    launch = _launch_of(q, lists, 1 if results.peaks is not None else split_kv, backend)
    if checks_wait() or launch.backend == "torch":
        for keys in lists:
            if not keys.skips_outside:
                keys.check()
    backends.load(launch.backend).sparse(
        results, with_contiguous_rows(q), lists, scoring, launch, pause
    )


def _check_alike(extra_keys: KeyList, keys: KeyList) -> None:
    extra, cache = extra_keys.cache, keys.cache
    check_choice("the device of extra_keys", extra.data.device, [cache.data.device])
    kinds = {
        (x.takes_descale, x.token.dtype == torch.float16) for x in (extra.layout, cache.layout)
    }
    if len(kinds) > 1:
        raise InvalidArgument(
            f"extra_keys are {extra.layout.format}, and keys {cache.layout.format}; "
            "both must be float16 or neither, and both have one scale for the tensor or neither"
        )


def _launch_of(
    q: torch.Tensor, lists: Sequence[KeyList], split_kv: int | None, backend: Backend | None
) -> SparseLaunch:
    cache, plan, heads = lists[0].cache, lists[0].plan, check_heads(q.shape[1])
    count = sum(map(most_keys, lists))
    if plan is not None:
        check_choice("split_kv beside a plan", split_kv, [None])
        check_choice("backend beside a plan", backend, [None, plan.backend])
        is_default, settings = plan.spec.batch.backend_is_default, plan.spec.settings[0]
        return SparseLaunch(plan.device, plan.backend, is_default, settings, plan.split_kv, count)
    check_split(split_kv, None)
    device, is_default = cache.device, backend is None
    backend = choose_backend(device, cache.layout, backend)
    settings = latent_settings(device, cache.layout, backend).for_row(heads)
    # One row may own all of a flat list, so the mean row must not limit a split that is asked for.
    longest = sum(most_keys(keys, evenly=split_kv is None) for keys in lists)
    splits = sparse_splits(len(q), heads, longest, settings, device, split_kv)
    return SparseLaunch(device, backend, is_default, settings, splits, count)
