"""The RPCs of `mqa.v1.MqaService`."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import grpc
import torch
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor

from mqa_client.wire import SERVICE
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.enums import encode_enum
from mqa_client.wire.tensors import as_array, fill_tensor
from mqa_kernels import compile_count
from mqa_server.errors import status_of
from mqa_server.metrics import Metrics
from mqa_server.operations import attention, blocks, indexer, writes
from mqa_server.operations.common import Host
from mqa_server.registry import Cache
from mqa_server.specs import parse_spec
from mqa_server.version import VERSION
from mqa_server.worker import Caller, Job, Stopwatch, Worker

log = logging.getLogger(__name__)

Handler: TypeAlias = Callable[[Any, Caller], Any]
Operation: TypeAlias = Callable[[Host, Any], tuple[Job, Any]]

_OPERATIONS: dict[str, Operation] = {
    "Write": writes.write,
    "ImportBlocks": blocks.import_blocks,
    "ExportBlocks": blocks.export_blocks,
    "CopyBlocks": blocks.copy_blocks,
    "Logits": indexer.logits,
    "Select": indexer.select,
    "Attend": attention.attend,
}


class Service:
    def __init__(self, host: Host, worker: Worker, metrics: Metrics) -> None:
        self._host = host
        self._registry = host.registry
        self._worker = worker
        self._metrics = metrics

    def add_to(self, server: grpc.Server) -> None:
        handlers: dict[str, Handler] = {
            "GetServerInfo": self._get_server_info,
            "CreateCache": self._create_cache,
            "GetCache": self._get_cache,
            "ListCaches": self._list_caches,
            "DeleteCache": self._delete_cache,
            **{name: partial(self._operate, name) for name in _OPERATIONS},
        }
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            method.name: grpc.unary_unary_rpc_method_handler(
                partial(self._answer, method, handlers[method.name])
            )
            for method in pb.DESCRIPTOR.services_by_name["MqaService"].methods
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])

    def _answer(
        self, method: MethodDescriptor, handler: Handler, data: bytes, context: grpc.ServicerContext
    ) -> Any:
        name, stopwatch = method.name, Stopwatch()
        try:
            request = message_factory.GetMessageClass(method.input_type).FromString(data)
            reply = handler(request, Caller(context, stopwatch)).SerializeToString()
        except Exception as error:
            code, message = status_of(error)
            if code == grpc.StatusCode.INTERNAL:
                log.exception("%s failed", name)
        else:
            self._metrics.requests.labels(name, "OK").inc()
            self._metrics.request_seconds.labels(name).observe(stopwatch.elapsed)
            return reply
        self._metrics.requests.labels(name, code.name).inc()
        return context.abort(code, message)

    def _operate(self, name: str, request: Any, caller: Caller) -> Any:
        stopwatch = caller.stopwatch
        job, reply = _OPERATIONS[name](self._host, request)
        stopwatch.lap("validate")
        results = self._worker.call(partial(self._run, job, stopwatch), caller)
        for field, tensor in results.items():
            fill_tensor(getattr(reply, field), as_array(field, tensor))
        stopwatch.lap("copy_out")
        reply.timings.CopyFrom(pb.Timings(**stopwatch.seconds))

        for stage, seconds in stopwatch.seconds.items():
            self._metrics.stage_seconds.labels(name, stage).observe(seconds)
        if hasattr(reply, "execution"):
            self._metrics.split_kv.labels(name).observe(reply.execution.split_kv)
        self._metrics.nan_scores.inc(getattr(reply, "nan_count", 0))
        return reply

    def _run(self, job: Job, stopwatch: Stopwatch) -> dict[str, torch.Tensor]:
        stopwatch.lap("queue")
        if job.handle is not None:
            self._registry.find(job.handle)
        compiled = compile_count()
        try:
            return self._worker.run(job, stopwatch)
        finally:
            self._metrics.compiles.inc(compile_count() - compiled)

    def _get_server_info(
        self, _: pb.GetServerInfoRequest, caller: Caller
    ) -> pb.GetServerInfoResponse:
        device = self._host.device
        return pb.GetServerInfoResponse(
            version=VERSION,
            device=str(device.torch_device),
            device_name=device.name,
            arch=device.arch,
            compute_units=device.compute_units,
            native_fp8=encode_enum(
                "native_fp8", pb.Dtype, device.native_fp8 and device.native_fp8.name
            ),
            backends=[encode_enum("backends", pb.Backend, name) for name in device.backends],
            decode_kernel=encode_enum(
                "decode_kernel", pb.AttentionKernel, self._host.decode_kernel
            ),
            limits=self._host.limits,
            cache_bytes=self._registry.used_bytes(),
        )

    def _create_cache(
        self, request: pb.CreateCacheRequest, caller: Caller
    ) -> pb.CreateCacheResponse:
        wanted = (request.name, parse_spec(request.spec), request.layers, request.num_blocks)
        self._registry.check_room(*wanted)  # So that a refusal need not wait for the device.
        cache = self._worker.call(partial(self._registry.create, *wanted), caller)
        return pb.CreateCacheResponse(cache=self._describe(cache))

    def _get_cache(self, request: pb.GetCacheRequest, caller: Caller) -> pb.GetCacheResponse:
        return pb.GetCacheResponse(cache=self._describe(self._registry.named(request.name)))

    def _list_caches(self, _: pb.ListCachesRequest, caller: Caller) -> pb.ListCachesResponse:
        return pb.ListCachesResponse(caches=map(self._describe, self._registry.all()))

    def _delete_cache(
        self, request: pb.DeleteCacheRequest, caller: Caller
    ) -> pb.DeleteCacheResponse:
        self._worker.call(partial(self._registry.delete, request.handle), caller)
        return pb.DeleteCacheResponse()

    def _describe(self, cache: Cache) -> pb.CacheInfo:
        return pb.CacheInfo(
            handle=pb.CacheHandle(name=cache.name, epoch=cache.epoch),
            spec=cache.spec.message(),
            layers=cache.layers,
            num_blocks=cache.num_blocks,
            block_bytes=cache.spec.layout.block_bytes,
            block_format_version=blocks.BLOCK_FORMAT_VERSION,
            blocks_per_transfer=blocks.blocks_per_transfer(self._host, cache),
        )
