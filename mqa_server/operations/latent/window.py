"""The part of a V4 layer that every ratio has: the window's keys, the rotations and the softmax."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import mqa_kernels
from mqa_kernels import Attention, InvalidArgument, KeyList, RMSNorm, Rotation
from mqa_kernels.checks import FLOAT_DTYPES, check_choice, check_shape, check_tensor
from mqa_kernels.conformance.latent.transforms import RotateVariant
from mqa_kernels.formats.latent_layout import VALUE_DIM
from mqa_kernels.latent.rotation import PAIRS
from mqa_kernels.latent.write import check_latent_keys
from mqa_server.engine.backends import Choice
from mqa_server.engine.job import OWN, CacheUse, Inputs, Job
from mqa_server.operations.call import Call, Resources, Step
from mqa_server.operations.latent.call import LatentCall, scoring_of


class WindowCall(LatentCall):
    """Its rows are its new tokens, whose keys it norms, rotates and appends."""

    def __init__(self, call: Call, server: Resources, return_lse: bool, norm_eps: float) -> None:
        _check_lengths(call.step)
        super().__init__(call, server, return_lse)
        self._norm_eps = norm_eps
        check_choice("the head_dim of cache", self.layout.head_dim, [VALUE_DIM])
        check_choice("the dtype of q", self.q.dtype, FLOAT_DTYPES)
        check_tensor("frequencies", call.meta("frequencies"), (PAIRS,), [torch.float32])
        check_tensor("norm_weight", call.meta("norm_weight"), (VALUE_DIM,), [torch.float32])
        check_latent_keys(self.layout, call.meta("keys"), len(self.rows))

    def rotating(self, heads: int, dtype: torch.dtype) -> Choice:
        """The back end that rotates such vectors."""
        variant = RotateVariant(
            layout=self.layout, placement=self.placement, rotated_heads=heads, inputs=dtype
        )
        return self._server.backends.choose(variant, self._call.execution.backend)

    def attention(
        self, entries_of: Callable[[Inputs], KeyList | None]
    ) -> Callable[[Inputs], Attention]:
        backend, norm = self.rotating(self.heads, self.q.dtype).backend, RMSNorm(eps=self._norm_eps)

        def attend(inputs: Inputs) -> Attention:
            (cache, plan, _), rotation = inputs.own, rotation_of(inputs)
            found = mqa_kernels.attend_sparse(
                mqa_kernels.rotate(inputs.tensors["q"], rotation, norm=norm, backend=backend),
                KeyList(cache, plan=plan),
                scoring_of(inputs),
                extra_keys=entries_of(inputs),
                between_runs=inputs.pause,
            )
            output = found.output
            mqa_kernels.rotate(output, rotation, inverse=True, out=output, backend=backend)
            return found

        return attend

    def job(self, *args: Any, **more: Any) -> Job:
        job = super().job(*args, **more)
        if (follow := (use := job.uses[OWN]).following) is None:
            return job

        def following(step: Step) -> CacheUse | None:
            _check_lengths(step)
            return follow(step)

        return replace(job, uses={OWN: use._replace(following=following)})

    def _write_job(self, tokens: int) -> Job:
        check_shape("slots", (tokens,), (len(self.rows),))
        backend, self_checks = self.rotating(self.heads, self._call.meta("keys").dtype)
        eps, for_q = self._norm_eps, self.rotating(self.heads, self.q.dtype)

        def run(inputs: Inputs) -> None:
            (cache, _, slots), tensors = inputs.own, inputs.tensors
            norm, rotation = RMSNorm(tensors["norm_weight"], eps), rotation_of(inputs)
            mqa_kernels.write_latent(
                cache, tensors["keys"], slots, norm=norm, rotation=rotation, backend=backend
            )

        return Job(
            description=f"{backend} on the window",
            run=run,
            self_checks=self_checks + for_q.self_checks,
            part_backends=frozenset({backend, for_q.backend}),
        )


def _check_lengths(step: Step) -> None:
    if "row_ends" in step.batch:
        raise InvalidArgument("the batch has row_ends; this call needs context_lens")


def rotation_of(inputs: Inputs) -> Rotation:
    """A row's token is the last of its keys, so an empty row counts as padding."""
    return Rotation(inputs.own.plan.row_ends, inputs.tensors["frequencies"], offset=-1)
