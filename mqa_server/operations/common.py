"""The parts that the operations' requests share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.enums import decode_enum, encode_enum
from mqa_client.wire.steps import KernelRequest, layer_tensors
from mqa_kernels import (
    MAX_CONTEXT,
    AttentionKernel,
    Backend,
    Device,
    IndexCache,
    InvalidArgument,
    KVCache,
    Rows,
)
from mqa_kernels.buckets import Plan
from mqa_kernels.checks import check_int, check_shape
from mqa_kernels.conformance.variants import Placement, Reader, pool_placement
from mqa_kernels.schedule import check_split
from mqa_server.errors import check_limit
from mqa_server.fields import (
    array_field,
    blocks_field,
    meta_tensor,
    optional_field,
    required,
    tensor_field,
)
from mqa_server.operations.prepared import Prepared, Step
from mqa_server.registry import Registry
from mqa_server.specs import IndexSpec, Spec, parse_spec
from mqa_server.trust import Question, Trust
from mqa_server.tuning import TuningTable

P = TypeVar("P")

MAX_TABLE_ENTRIES = 2**26


@dataclass(frozen=True)
class Host:
    """What operations may know of the server."""

    device: Device
    registry: Registry
    limits: pb.Limits
    decode_kernel: AttentionKernel
    tuning: TuningTable
    trust: Trust

    def check_reply(self, size: int) -> int:
        check_limit(
            "the reply's size in bytes", size, "max_reply_bytes", self.limits.max_reply_bytes
        )
        return size

    def check_scratch(self, size: int) -> None:
        limit = self.limits.max_scratch_bytes
        check_limit("the call's working memory in bytes", size, "max_scratch_bytes", limit)


class Job(NamedTuple):
    """A checked transfer, ready for the device."""

    run: Callable[..., dict[str, torch.Tensor] | None]
    """Takes the inputs, on the device, and `pause` to call between pieces of long work. Returns
    tensors by the name of their field in the reply."""
    inputs: Sequence[torch.Tensor]
    handle: pb.CacheHandle
    unsettled: tuple[Question, ...] = ()
    """While there is any, the job must not run."""


class Source(NamedTuple):
    """The keys that a call reads. Those that came with it are still on the host."""

    spec: Spec
    cache: IndexCache | KVCache
    placement: Placement = "apart"
    handle: pb.CacheHandle | None = None
    contiguous_keys: int | None = None


def parse_source(host: Host, source: pb.CacheSource) -> Source:
    if source.HasField("resident"):
        found = host.registry.find(source.resident.handle)
        layer = found.spec.wrap(found.blocks(source.resident.layer))
        placement = pool_placement(found.pool, host.device)
        return Source(found.spec, layer, placement, source.resident.handle)
    if source.HasField("inline"):
        spec = parse_spec(source.inline.spec)
        blocks = blocks_field(source.inline, spec.layout.block_bytes)
        check_int("the number of blocks", len(blocks), 1, 2**31)
        return Source(spec, spec.wrap(blocks))
    if source.HasField("contiguous"):
        keys = tensor_field(source.contiguous, "keys")
        cache = IndexCache.contiguous(keys, tensor_field(source.contiguous, "key_scales"))
        return Source(IndexSpec(cache.layout), cache, contiguous_keys=len(keys))
    raise InvalidArgument("cache is missing; it must be resident, inline or contiguous")


def parse_execution(execution: pb.Execution) -> dict[str, Any]:
    """Arguments for a plan. Call this first: a split that is refused is refused before all else."""
    split_kv = optional_field(execution, "split_kv")
    schedule = decode_enum("schedule", pb.Schedule, execution.schedule)
    check_split(split_kv, schedule)
    backend = decode_enum("backend", pb.Backend, execution.backend)
    return {"split_kv": split_kv, "schedule": schedule, "backend": backend}


def execution_message(plan: Plan) -> pb.Execution:
    return pb.Execution(
        split_kv=plan.split_kv,
        schedule=encode_enum("schedule", pb.Schedule, plan.schedule),
        backend=encode_enum("backend", pb.Backend, plan.backend),
    )


class KernelCall:
    """What the requests of all three kernels share, checked."""

    def __init__(self, host: Host, request: KernelRequest, step: Step) -> None:
        self._execution = parse_execution(request.execution)
        self.requested_backend: Backend | None = self._execution.pop("backend")
        self.host, self._request, self.step = host, request, step
        self.source = parse_source(host, request.cache)
        self.tensors = {name: meta_tensor(name, x) for name, x in layer_tensors(request).items()}
        q = required(self.tensors, "q")
        check_shape("q", q.shape, ("rows", "heads", "head_dim"))
        self.heads = q.shape[1]
        self._unsettled: tuple[Question, ...] = ()
        self._rows_key = (len(q), self.source.contiguous_keys)
        self.rows = step.remember(
            "rows", self._rows_key, lambda: _parse_rows(host, step.batch, q, self.source)
        )

    def plan(self, operation: str, make: Callable[..., P], variant: Reader, **options: Any) -> P:
        """The step's plan for these options. The request's split wins, then the table's."""
        backend, self._unsettled = self.host.trust.choose(variant, self.requested_backend)
        self._description = f"{operation} with {backend} on {variant}"
        source = self.source
        options |= self._execution | {"heads": self.heads, "backend": backend}

        def work_out() -> P:
            if options["split_kv"] is None and options["schedule"] is None:
                rows = self.rows.windowed(options.get("window") or MAX_CONTEXT)
                longest = int((rows.ends - rows.starts).max(initial=0))
                shape = (self.heads, len(rows), longest)
                options.update(self.host.tuning.choose(operation, source.spec, *shape, backend))
            return make(self.rows, device=self.host.device, **options)

        key = (operation, self._rows_key, source.spec, source.cache.num_blocks, *options.values())
        return self.step.remember("plan", key, work_out)

    def prepared(self, **fields: Any) -> Prepared:
        resident = self.source.handle is not None
        return Prepared(
            options=self._request.SerializeToString() if resident else b"",
            inline_cache=None if resident else self.source.cache,
            tensors=self.tensors,
            slots=None,
            description=self._description,
            unsettled=self._unsettled,
            **fields,
        )


def _parse_rows(host: Host, batch: pb.Batch, q: torch.Tensor, source: Source) -> Rows:
    check_limit("the number of rows in q", len(q), "max_rows", host.limits.max_rows)
    given = {field.name: array_field(batch, field.name) for field, _ in batch.ListFields()}
    for name, array in given.items():
        check_int(f"the size of {name}", array.size, 0, MAX_TABLE_ENTRIES)
        entries = (array.shape[0] if array.ndim else 0) - (name == "cu_seqlens_q")
        check_limit(f"the length of {name}", entries, "max_rows", host.limits.max_rows)

    names = set(given)
    if source.contiguous_keys is not None:
        if names != {"row_starts", "row_ends"}:
            raise InvalidArgument(
                f"the batch has {sorted(names)}; contiguous keys need row_starts and row_ends"
            )
        return Rows.contiguous(**given, num_keys=source.contiguous_keys)
    if names == {"block_tables", "context_lens"}:
        return Rows.decode(**given, num_rows=len(q))
    if names == {"block_tables", "context_lens", "cu_seqlens_q"}:
        return Rows.prefill(**given, num_rows=len(q))
    if names == {"block_tables", "row_sequences", "row_starts", "row_ends"}:
        return Rows.ranges(**given)
    raise InvalidArgument(
        f"the batch has {sorted(names)}; it must have block_tables, with either context_lens "
        "(and perhaps cu_seqlens_q) or row_sequences, row_starts and row_ends"
    )
