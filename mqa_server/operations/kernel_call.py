"""The checks and the planning that all kernel calls share."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from mqa_kernels import InvalidArgument
from mqa_kernels.checks import check_int, check_shape
from mqa_kernels.conformance.placement import Placement, pool_placement
from mqa_kernels.conformance.variants import ReadVariant
from mqa_kernels.planning.plan import Plan
from mqa_server.caches.registry import Handle
from mqa_server.engine.job import OWN, CacheUse, Inputs, Job, Results
from mqa_server.engine.staging import TensorType
from mqa_server.errors import check_limit
from mqa_server.operations.call import Call, Executed, InlineCache, Payload, Resources
from mqa_server.operations.family import Family
from mqa_server.operations.steps import Following, rows_of, slots_of, tuned_split, unread_in
from mqa_server.operations.writes import write_job

P = TypeVar("P", bound=Plan[Any])


class KernelCall:
    """A call whose cache and batch are checked. An operation then calls `plan`, and then `job`."""

    def __init__(self, call: Call, family: Family, server: Resources) -> None:
        self._call, self._family, self._server = call, family, server
        self.placement: Placement = "apart"
        self.contiguous_keys: int | None = None
        # An inline or contiguous cache is still on the host.
        if isinstance(source := call.cache, Handle):
            found = server.registry.find(source)
            self.spec, self.cache = found.spec, found.spec.wrap(found.blocks(0))
            self.placement = pool_placement(found.pool, server.device)
        elif isinstance(source, InlineCache):
            self.spec, count = source.spec, count_blocks(source.blocks, source.spec.block_layout)
            check_int("the number of blocks", count, 1, 2**31)
            self.cache = self.spec.wrap(source.blocks.copy().view(count, -1))
        else:
            self.spec, self.cache = family.spec.from_contiguous(*map(Payload.copy, source))
            self.contiguous_keys = source.keys.type.shape[0]
        if not isinstance(self.spec, family.spec):
            raise InvalidArgument(f"cache is {self.spec.noun}; it must be {family.spec.noun}")
        self.q = call.meta("q")
        check_shape("q", self.q.shape, ("rows", "heads", "head_dim"))
        num_rows, self.heads, _ = self.q.shape
        check_limit("the number of rows in q", num_rows, "max_rows", server.limits.max_rows)
        self._rows_key = (num_rows, self.contiguous_keys)
        self.rows = rows_of(call.step, server.limits, *self._rows_key)

    def plan(
        self,
        make: Callable[..., P],
        variant: ReadVariant,
        most_keys: int | None = None,
        tuned_as: str | None = None,
        **options: Any,
    ) -> P:
        """The step's plan for these options. The request's split wins, then the tuning table's.

        For the tuning table, `most_keys` bounds those that a row sees, and `tuned_as` names its
        entries, if the operation's key does not.
        """
        server, execution = self._server, self._call.execution
        name = self._call.operation.key()
        backend, self._self_checks = server.backends.choose(variant, execution.backend)
        self._description = f"{name} with {backend} on {variant}"
        if self._self_checks:
            backend = "torch"  # It checks the batch on the host, and runs no unchecked kernel.
        split = {"split_kv": execution.split_kv, "schedule": execution.schedule}
        options |= split | {"heads": self.heads, "backend": backend}

        self._tuned = partial(
            tuned_split, server.tuning, tuned_as or name, self.spec, self.heads, most_keys, backend
        )

        def work_out() -> tuple[P, bool]:
            if not any(split.values()):
                options.update(self._tuned(self.rows))
            with self._call.planning(f"planning {name}") if backend != "torch" else nullcontext():
                plan = make(self.cache, self.rows, device=server.device, **options)
                return plan, may_pause(plan)

        key = (name, self._rows_key, self.spec, self.cache.num_blocks, *options.items())
        plan, self._is_chunked = self._call.step.remember("plan", key, work_out)
        return plan

    def job(
        self,
        plan: Plan[Any],
        run: Callable[[Inputs], dict[str, torch.Tensor]],
        results: Mapping[str, TensorType],
        finish: Callable[[Results], Results],
        layer_types: Mapping[str, TensorType] = {},
        may_follow: bool = True,
        **more: Any,
    ) -> Job:
        """The job includes any append.

        Args:
            layer_types: the tensors that `layer_data` makes.
            may_follow: whether `finish` suits any step of the same shape.
        """
        call, is_resident = self._call, isinstance(self._call.cache, Handle)
        types = {name: tensor.type for name, tensor in call.tensors.items()}
        use = CacheUse(plan, execution=Executed(plan.split_kv, plan.schedule, plan.backend))
        job = Job(
            description=self._description,
            run=run if self._is_chunked else lambda inputs: run(inputs._replace(pause=None)),
            tensors={**types, **layer_types},
            checked=frozenset(layer_types),
            finish=finish,
            self_checks=self._self_checks,
            inline_cache=None if is_resident else self.cache,
            uses={OWN: use},
            results=results,
            signature=call.signature if is_resident and not self._is_chunked else None,
            **more,
        )
        job = self._after_append(job) if call.appends else job
        if not is_resident or not may_follow or (self._is_chunked and plan.backend != "torch"):
            return job
        use, limits = job.uses[OWN], self._server.limits
        following = Following(plan, use.slots, limits, self._tuned, self._tuned(self.rows))
        return replace(job, uses={OWN: use._replace(following=following)})

    def _write_job(self, tokens: int) -> Job:
        return write_job(self._family, self._call, self.spec, self.placement, tokens, self._server)

    def _after_append(self, job: Job) -> Job:
        """The write chooses its own back end, so that appending never changes the kernel's."""
        step, size = self._call.step, self.cache.layout.block_size
        slots = slots_of(step, self.cache.num_slots, self._server.device)
        write = self._write_job(len(slots))

        def run(inputs: Inputs) -> dict[str, torch.Tensor] | None:
            write.run(inputs)
            return job.run(inputs)

        unread = unread_in(step, slots, self.rows, size)
        return replace(
            job,
            run=run,
            tensors={**job.tensors, **write.tensors},
            layer_data=lambda call: {**job.layer_data(call), **write.layer_data(call)},
            checked=job.checked | write.checked,
            unsigned_scales=write.unsigned_scales,
            self_checks=write.self_checks + job.self_checks,
            part_backends=write.part_backends,
            uses={OWN: job.uses[OWN]._replace(slots=slots, unread_tokens=unread)},
        )


def may_pause(plan: Plan[Any]) -> bool:
    """A call that may pause gets no graph. The torch back end decides as it goes."""
    return plan.backend == "torch" or plan.is_chunked


def count_blocks(blocks: Payload, layout: Any) -> int:
    """Takes uint8 of any shape that has the number of blocks first."""
    meta = blocks.type.meta()
    if meta.dtype != torch.uint8 or meta.ndim < 2 or meta.shape[1:].numel() != layout.block_bytes:
        raise InvalidArgument(
            f"blocks is {str(meta.dtype).removeprefix('torch.')} {list(meta.shape)}; "
            f"it must be uint8, with {layout.block_bytes} bytes to a block"
        )
    return len(meta)
