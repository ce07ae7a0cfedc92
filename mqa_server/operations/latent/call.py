"""The checks, the scoring and the results that every call on a latent cache has."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import mqa_kernels
from mqa_kernels import Attention, KeyList, LatentLayout, LatentScoring, SparsePlan
from mqa_kernels.conformance.latent.variants import SparseVariant
from mqa_kernels.formats.latent_layout import VALUE_DIM
from mqa_kernels.latent.call import check_latent_queries
from mqa_kernels.latent.plan import check_heads
from mqa_kernels.planning.plan import Plan
from mqa_kernels.softmax.results import output_dtype
from mqa_server.engine.job import SELECTION, Inputs, Job, Operands
from mqa_server.engine.staging import Bytes, TensorType
from mqa_server.operations.call import (
    Call,
    Resources,
    per_head_bytes,
    required,
    scalars_bytes,
    scalars_type,
)
from mqa_server.operations.kernel_call import KernelCall
from mqa_server.operations.latent.cache import FAMILY, kv_descale_of
from mqa_server.operations.latent.indices import Listed

SPARSE = "sparse_attend"
"""In a tuning table. Attention over k keys has one kernel, whichever call has chosen them."""


class LatentCall(KernelCall):
    """An operation calls `plan` or `sparse_plan`, and then `attention_job`."""

    def __init__(self, call: Call, server: Resources, return_lse: bool) -> None:
        super().__init__(call, FAMILY, server)
        self.layout: LatentLayout = self.cache.layout
        check_latent_queries(self.q, len(self.rows), check_heads(self.heads), self.layout)
        sinks = call.meta("sinks") if "sinks" in call.tensors else None
        LatentScoring(softmax_scale=1.0, sinks=sinks).check(self.heads)
        self.traits: dict[str, Any] = {
            "layout": self.layout,
            "placement": self.placement,
            "heads": self.heads,
            "q": self.q.dtype,
            "sinks": None if sinks is None else sinks.dtype,
        }
        """The fields of its variant."""
        shape = len(self.q), self.heads
        self.results = {"output": TensorType(output_dtype(self.q), (*shape, VALUE_DIM))}
        if return_lse:
            self.results["lse"] = TensorType(torch.float32, shape)
        self.check_reply()

    def check_reply(self, more: int = 0) -> None:
        self._server.limits.check_reply(sum(kind.nbytes for kind in self.results.values()) + more)

    def sparse_plan(self, k: int) -> SparsePlan:
        return self.plan(mqa_kernels.plan_sparse, SparseVariant(**self.traits), k, SPARSE, k=k)

    def attention_job(
        self,
        plan: Plan[Any],
        attend: Callable[[Inputs], Attention],
        listed: Listed | None = None,
        **more: Any,
    ) -> Job:
        self._server.limits.check_scratch(plan.scratch_bytes)
        names = [*self.results]
        given = {n: x.type for n, x in self._call.tensors.items() if n in ("sinks", "indices")}

        def run(inputs: Inputs) -> dict[str, torch.Tensor]:
            found = attend(inputs)
            return {name: getattr(found, name) for name in names}

        return self.job(
            plan,
            run,
            self.results,
            lambda found: {name: found[name] for name in names},
            layer_types={"scoring": scalars_type(2), **given},
            layer_data=partial(_layer_data, self.layout, listed),
            checks_against_step=listed is not None,
            **more,
        )


def scoring_of(inputs: Inputs) -> LatentScoring:
    scale, kv_descale = inputs.tensors["scoring"][:, 0]
    return LatentScoring(
        softmax_scale=scale, kv_descale=kv_descale, sinks=inputs.tensors.get("sinks")
    )


def attend_to(keys: KeyList, inputs: Inputs) -> Attention:
    q, scoring = inputs.tensors["q"], scoring_of(inputs)
    return mqa_kernels.attend_sparse(q, keys, scoring, between_runs=inputs.pause)


def attend_to_selection(inputs: Inputs) -> Attention:
    return attend_to(selected_keys(inputs.own, inputs), inputs)


def selected_keys(operands: Operands, inputs: Inputs) -> KeyList:
    """A selection's padding comes last, so a row with fewer than k keys can stop early."""
    (cache, plan, _), indices = operands, inputs.tensors[SELECTION]
    return KeyList(cache, indices, plan=plan, lengths=plan.row_ends, skips_outside=True)


def _layer_data(layout: LatentLayout, listed: Listed | None, call: Call) -> dict[str, Bytes]:
    scale = required("softmax_scale", call.scalars.get("softmax_scale"))
    q_descale, kv_descale = call.scalars.get("q_descale", 1.0), kv_descale_of(call, layout)
    LatentScoring(softmax_scale=scale, q_descale=q_descale).check(heads=0)
    data = {"scoring": scalars_bytes(scale * q_descale, kv_descale)}
    if "sinks" in call.tensors:
        data["sinks"] = per_head_bytes(call, "sinks")
    if listed is not None:
        data["indices"] = listed.checked_bytes(call)
    return data
