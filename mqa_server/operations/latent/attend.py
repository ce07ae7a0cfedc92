"""LatentAttend: over all of a row's keys, over listed ones, or over the step's last selection."""

from dataclasses import dataclass, replace

import numpy as np
import torch

import mqa_kernels
from mqa_kernels import MAX_K, Attention, InvalidArgument
from mqa_kernels.checks import check_int
from mqa_kernels.conformance.latent.variants import LatentVariant
from mqa_server.caches.registry import Handle
from mqa_server.engine.job import SELECTOR, Inputs, Job
from mqa_server.engine.selections import SelectionUse
from mqa_server.engine.staging import TensorType
from mqa_server.operations.call import Call, Payload, Resources
from mqa_server.operations.family import KernelOperation
from mqa_server.operations.latent.call import (
    SPARSE,
    LatentCall,
    attend_to,
    attend_to_selection,
    scoring_of,
)
from mqa_server.operations.latent.indices import Listed
from mqa_server.operations.steps import rows_of


@dataclass(frozen=True)
class LatentAttend(KernelOperation):
    answer = "output"
    tolerance = 1e-2
    schedules = ("balanced",)

    window: int | None = None
    reuse_top_k: int | None = None
    return_lse: bool = False

    @classmethod
    def tuned_as(cls) -> tuple[str, ...]:
        return cls.key(), SPARSE

    @classmethod
    def to_warm(cls, call: Call) -> list[Call]:
        dense = replace(call, scalars={"softmax_scale": 1.0})
        no_key = Payload(TensorType(torch.int32, (1, 1)), np.int32(-1).tobytes())
        return [dense, replace(dense, tensors={**call.tensors, "indices": no_key})]

    def prepare(self, call: Call, server: Resources) -> Job:
        choices = {"indices": call.tensors.get("indices"), **vars(self), "return_lse": None}
        if len(given := [name for name, value in choices.items() if value is not None]) > 1:
            raise InvalidArgument(f"{' and '.join(given)} are set; a call takes only one of them")
        if SELECTOR in call.other_caches and self.reuse_top_k is None:
            raise InvalidArgument("selector is set; it needs reuse_top_k, which is missing")
        checked = LatentCall(call, server, self.return_lse)
        if "indices" in call.tensors:
            return _listed_job(checked, call, server)
        if self.reuse_top_k is not None:
            return _reusing_job(checked, call, server, self.reuse_top_k)
        variant = LatentVariant(**checked.traits)
        plan = checked.plan(mqa_kernels.plan_latent, variant, self.window, window=self.window)
        return checked.attention_job(plan, _attend_to_all)


def _attend_to_all(inputs: Inputs) -> Attention:
    (cache, plan, _), q = inputs.own, inputs.tensors["q"]
    return mqa_kernels.attend_latent(q, cache, plan, scoring_of(inputs), between_runs=inputs.pause)


def _listed_job(checked: LatentCall, call: Call, server: Resources) -> Job:
    count = len(checked.rows)
    listed = Listed.of(call, count, lambda step: rows_of(step, server.limits, count, None))
    plan = checked.sparse_plan(listed.k)
    return checked.attention_job(
        plan, lambda inputs: attend_to(listed.keys(inputs.own, inputs), inputs), listed
    )


def _reusing_job(checked: LatentCall, call: Call, server: Resources, k: int) -> Job:
    shape = len(checked.rows), check_int("reuse_top_k", k, 1, MAX_K)
    if not (call.step.id.id and isinstance(call.cache, Handle)):
        raise InvalidArgument(f"reuse_top_k is {k}; it is only for a call in a step with an id")
    selector = call.other_caches.get(SELECTOR, call.cache)
    use = SelectionUse(server.selections, call.step.id, selector.name, shape, is_reused=True)
    return checked.attention_job(checked.sparse_plan(k), attend_to_selection, selection=use)
