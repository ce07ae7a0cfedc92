"""The RPCs of `mqa.v1.MqaService`."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import grpc

from mqa_client.wire import LARGE_MESSAGES, REQUEST_ID, SERVICE
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.codecs import TensorCodec, decode
from mqa_server.caches.registry import Cache
from mqa_server.config.settings import triton_version
from mqa_server.engine.job import Caller, Results, Stopwatch
from mqa_server.errors import Cancelled, Expired, LimitExceeded, Stopping
from mqa_server.operations import lifecycle, transfers
from mqa_server.transport.calls import OPERATIONS, Calls
from mqa_server.transport.decode import decode_descales, decode_handle, decode_shapes, decode_spec
from mqa_server.transport.encode import fill
from mqa_server.transport.lanes import Lanes
from mqa_server.transport.outcomes import Origin, Outcomes
from mqa_server.transport.streams import Streams
from mqa_server.version import VERSION

_LISTED_EXCLUSIONS = 64


class Service:
    def __init__(self, calls: Calls, streams: Streams, lanes: Lanes, outcomes: Outcomes) -> None:
        self._calls = calls
        self._pipeline = calls.pipeline
        self._registry = calls.pipeline.server.registry
        self._streams = streams
        self._lanes = lanes
        self._outcomes = outcomes
        self._handlers: dict[str, Callable[[Any, Caller], Results]] = {
            "GetServerInfo": self._get_server_info,
            "CreateCache": self._create_cache,
            "WarmCache": self._warm_cache,
            "GetCache": self._get_cache,
            "ListCaches": self._list_caches,
            "DeleteCache": self._delete_cache,
            "OpenLane": self._open_lane,
        }

    def add_to(self, server: grpc.Server) -> None:
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            name: grpc.unary_unary_rpc_method_handler(partial(self._answer, name))
            for name in (*self._handlers, *OPERATIONS)
        }
        methods["RunSteps"] = grpc.stream_stream_rpc_method_handler(self._run_steps)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])

    def _answer(self, name: str, data: bytes, context: grpc.ServicerContext) -> bytes:
        caller = Caller(Stopwatch(), partial(_check_present, context), len(data))
        kind, reply = getattr(pb, f"{name}Request"), getattr(pb, f"{name}Response")()
        try:
            has_attachment = hasattr(reply, "attachment")
            request, codec = (
                decode(kind, data) if has_attachment else (kind.FromString(data), TensorCodec())
            )
            if name in OPERATIONS:
                self._calls.answer(name, request, reply, codec, caller)
            else:
                fill(reply, self._handlers[name](request, caller))
            encoded = codec.encode(reply)
        except Exception as error:
            self._outcomes.abort(name, error, context)
        self._outcomes.succeeded(name, caller.stopwatch.elapsed, partial(Origin.of, context))
        return encoded

    def _run_steps(
        self, requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        origin = Origin.of(context)
        try:
            with self._streams.open(origin, context.is_active, context.cancel) as stream:
                context.send_initial_metadata(
                    ((REQUEST_ID, origin.request_id), (LARGE_MESSAGES, "1"))
                )
                yield from stream.answers(requests)
        except (LimitExceeded, Stopping) as error:
            self._outcomes.abort("RunSteps", error, context)

    def _open_lane(self, request: pb.OpenLaneRequest, caller: Caller) -> Results:
        return self._lanes.offer(request) | {"large_messages": True}

    def _get_server_info(self, _: pb.GetServerInfoRequest, caller: Caller) -> Results:
        server, engine = self._pipeline.server, self._pipeline.engine
        device = server.device
        return {
            "version": VERSION,
            "device": str(device.torch_device),
            "device_name": device.name,
            "arch": device.arch,
            "compute_units": device.compute_units,
            "native_fp8": device.native_fp8 and device.native_fp8.name,
            "backends": list(device.backends),
            "decode_kernel": server.decode_kernel,
            "limits": asdict(server.limits),
            "cache_bytes": self._registry.used_bytes(),
            "forced_backend": server.backends.forced,
            "exclusions": server.backends.exclusions()[-_LISTED_EXCLUSIONS:],
            "graph_replay": engine.graph_replay,
            "graph_replay_failure": engine.graph_failure,
            "triton_version": triton_version(device),
        }

    def _create_cache(self, request: pb.CreateCacheRequest, caller: Caller) -> Results:
        new = lifecycle.NewCache(
            name=request.name,
            spec=decode_spec(request.spec),
            layers=request.layers,
            num_blocks=request.num_blocks,
            given_descales=decode_descales(request.descales),
            idle_seconds=request.idle_seconds if request.HasField("idle_seconds") else None,
            warm=decode_shapes(request.warm),
            exist_ok=request.exist_ok,
        )
        return {"cache": self._describe(lifecycle.create_cache(self._pipeline, new, caller))}

    def _warm_cache(self, request: pb.WarmCacheRequest, caller: Caller) -> Results:
        cache = self._registry.find(decode_handle(request.handle))
        lifecycle.warm_cache(self._pipeline, cache, decode_shapes(request.shapes), caller)
        return {}

    def _get_cache(self, request: pb.GetCacheRequest, caller: Caller) -> Results:
        return {"cache": self._describe(self._registry.look_up(decode_handle(request)))}

    def _list_caches(self, _: pb.ListCachesRequest, caller: Caller) -> Results:
        return {"caches": [self._describe(cache) for cache in self._registry.all()]}

    def _delete_cache(self, request: pb.DeleteCacheRequest, caller: Caller) -> Results:
        lifecycle.delete_cache(self._pipeline, decode_handle(request.handle), caller)
        return {}

    def _describe(self, cache: Cache) -> Results:
        limits = self._pipeline.server.limits
        return {
            "handle": cache.handle,
            "spec": cache.spec,
            "layers": cache.layers,
            "num_blocks": cache.num_blocks,
            "block_bytes": cache.spec.block_layout.block_bytes,
            "block_format_version": transfers.BLOCK_FORMAT_VERSION,
            "blocks_per_transfer": transfers.blocks_per_transfer(limits, cache.spec),
            "descales": cache.options.descales.by_name,
            "idle_seconds": cache.usage.idle_seconds,
            "last_used": cache.usage.last_used,
        }


def _check_present(context: grpc.ServicerContext) -> None:
    if not context.is_active():
        # A client hangs up at its deadline by its own clock, which can be slightly ahead of ours.
        reason = Expired if context.time_remaining() < 0.1 else Cancelled
        raise reason("the caller left while the call waited")
