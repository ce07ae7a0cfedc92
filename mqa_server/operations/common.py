"""The parts that the operations' requests share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.enums import decode_enum, encode_enum
from mqa_kernels import (
    AttentionKernel,
    Backend,
    Device,
    IndexCache,
    InvalidArgument,
    KVCache,
    Rows,
    Schedule,
)
from mqa_kernels.checks import check_int, check_shape
from mqa_kernels.schedule import check_split
from mqa_server.errors import check_limit
from mqa_server.fields import array_field, blocks_field, optional_field, tensor_field
from mqa_server.registry import Registry
from mqa_server.specs import IndexSpec, Spec, parse_spec

MAX_TABLE_ENTRIES = 2**26


@dataclass(frozen=True)
class Host:
    """What operations may know of the server."""

    device: Device
    registry: Registry
    limits: pb.Limits
    decode_kernel: AttentionKernel

    def check_reply(self, size: int) -> None:
        check_limit(
            "the reply's size in bytes", size, "max_reply_bytes", self.limits.max_reply_bytes
        )

    def check_scratch(self, size: int) -> None:
        limit = self.limits.max_scratch_bytes
        check_limit("the call's working memory in bytes", size, "max_scratch_bytes", limit)


class Source(NamedTuple):
    """The keys that a call reads. Those that came with it are still on the host."""

    spec: Spec
    cache: IndexCache | KVCache
    handle: pb.CacheHandle | None = None
    contiguous_keys: int | None = None


def parse_source(host: Host, source: pb.CacheSource) -> Source:
    if source.HasField("resident"):
        found = host.registry.find(source.resident.handle)
        return Source(
            found.spec, found.spec.wrap(found.blocks(source.resident.layer)), source.resident.handle
        )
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


def execution_message(split_kv: int, schedule: Schedule, backend: Backend) -> pb.Execution:
    return pb.Execution(
        split_kv=split_kv,
        schedule=encode_enum("schedule", pb.Schedule, schedule),
        backend=encode_enum("backend", pb.Backend, backend),
    )


def parse_rows(host: Host, batch: pb.Batch, q: torch.Tensor, source: Source) -> Rows:
    check_shape("q", q.shape, ("rows", "heads", "head_dim"))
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
