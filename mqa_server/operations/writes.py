"""Storing new tokens, in a call of its own or before a kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from mqa_client.wire import service_pb2 as pb
from mqa_kernels import (
    Backend,
    IndexCache,
    InvalidArgument,
    KVCache,
    Slots,
    write_index_keys,
    write_kv,
)
from mqa_kernels.attention.write import check_kv
from mqa_kernels.indexer.write import KeyScales, check_index_keys
from mqa_server.fields import array_field, optional_field, tensor_field
from mqa_server.operations.common import Host, Source, parse_source
from mqa_server.specs import IndexSpec
from mqa_server.worker import Job


@dataclass(frozen=True)
class IndexTokens:
    keys: torch.Tensor
    slots: Slots
    key_scales: KeyScales

    def write(self, cache: IndexCache, backend: Backend | None = None) -> None:
        write_index_keys(cache, self.keys, self.slots, key_scales=self.key_scales, backend=backend)


@dataclass(frozen=True)
class KVTokens:
    keys: torch.Tensor
    values: torch.Tensor
    slots: Slots
    k_descale: float
    v_descale: float

    def write(self, cache: KVCache, backend: Backend | None = None) -> None:
        write_kv(
            cache,
            self.keys,
            self.values,
            self.slots,
            k_descale=self.k_descale,
            v_descale=self.v_descale,
            backend=backend,
        )


def parse_tokens(
    host: Host, tokens: pb.NewTokens, source: Source, k_descale: float = 1.0, v_descale: float = 1.0
) -> IndexTokens | KVTokens:
    slots = Slots(array_field(tokens, "slots"), source.cache.num_slots, host.device)
    keys = tensor_field(tokens, "keys")
    if isinstance(source.spec, IndexSpec):
        if tokens.HasField("values") or (k_descale, v_descale) != (1, 1):
            raise InvalidArgument("values and descales are for KV caches; this is an index cache")
        check_index_keys(source.spec.layout, keys, len(slots))
        return IndexTokens(keys, slots, source.spec.key_scales)
    values = tensor_field(tokens, "values")
    check_kv(source.spec.layout, keys, values, len(slots), k_descale, v_descale)
    return KVTokens(keys, values, slots, k_descale, v_descale)


def write(host: Host, request: pb.WriteRequest) -> tuple[Job, pb.WriteResponse]:
    source = parse_source(host, pb.CacheSource(resident=request.cache))
    descales = (optional_field(request, name, 1.0) for name in ("k_descale", "v_descale"))
    tokens = parse_tokens(host, request.tokens, source, *descales)
    job = Job(
        lambda new, cache: new.write(cache), [tokens, source.cache], [tokens.slots], source.handle
    )
    return job, pb.WriteResponse()


def after_append(job: Job, tokens: IndexTokens | KVTokens, backend: Backend) -> Job:
    """Makes a job, whose first input is its cache, write some tokens there first."""

    def run(
        new: Any, cache: IndexCache | KVCache, *inputs: object
    ) -> Mapping[str, torch.Tensor] | None:
        new.write(cache, backend)
        return job.run(cache, *inputs)

    return replace(job, run=run, inputs=[tokens, *job.inputs], plans=[tokens.slots, *job.plans])
