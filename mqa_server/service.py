"""The RPCs of `mqa.v1.MqaService`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import grpc

from mqa_client.wire import REQUEST_ID, SERVICE
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.carriers import Carrier, decode
from mqa_client.wire.enums import encode_enum
from mqa_kernels import InvalidArgument
from mqa_server.config import triton_version
from mqa_server.dispatch import KERNELS, TRANSFERS, Dispatcher
from mqa_server.errors import Cancelled, Expired, LimitExceeded, Stopping
from mqa_server.lanes import Lanes
from mqa_server.operations import blocks
from mqa_server.operations.common import Host
from mqa_server.outcomes import Origin, Outcomes
from mqa_server.registry import Cache
from mqa_server.specs import parse_spec
from mqa_server.streams import Streams
from mqa_server.version import VERSION
from mqa_server.warmup import check_shapes, warmup_calls
from mqa_server.worker import Caller, Stopwatch

Handler: TypeAlias = Callable[[Any, Caller], Any]

_LISTED_EXCLUSIONS = 64


class Service:
    def __init__(
        self,
        host: Host,
        dispatcher: Dispatcher,
        streams: Streams,
        lanes: Lanes | None,
        outcomes: Outcomes,
    ) -> None:
        self._host = host
        self._registry = host.registry
        self._dispatcher = dispatcher
        self._streams = streams
        self._lanes = lanes
        self._outcomes = outcomes

    def add_to(self, server: grpc.Server) -> None:
        handlers: dict[str, Handler] = {
            "GetServerInfo": self._get_server_info,
            "CreateCache": self.create_cache,
            "WarmCache": self._warm_cache,
            "GetCache": self._get_cache,
            "ListCaches": self._list_caches,
            "DeleteCache": self._delete_cache,
            "OpenLane": self._open_lane,
            **{name: partial(self._dispatcher.call, name) for name in (*KERNELS, *TRANSFERS)},
        }
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            name: grpc.unary_unary_rpc_method_handler(partial(self._answer, name, handler))
            for name, handler in handlers.items()
        }
        methods["RunSteps"] = grpc.stream_stream_rpc_method_handler(self._run_steps)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])

    def _answer(
        self, name: str, handler: Handler, data: bytes, context: grpc.ServicerContext
    ) -> bytes:
        stopwatch, kind = Stopwatch(), getattr(pb, f"{name}Request")
        try:
            request, carrier = (
                decode(kind, data) if name in KERNELS else (kind.FromString(data), Carrier())
            )
            caller = Caller(stopwatch, partial(_check_present, context), carrier, len(data))
            reply = carrier.encode(handler(request, caller))
        except Exception as error:
            self._outcomes.abort(name, error, context)
        self._outcomes.succeeded(name, stopwatch.elapsed, partial(Origin.of, context))
        return reply

    def _run_steps(
        self, requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        origin = Origin.of(context)
        try:
            with self._streams.open(origin, context.is_active, context.cancel) as stream:
                context.send_initial_metadata(((REQUEST_ID, origin.request_id),))
                yield from stream.answers(requests)
        except (LimitExceeded, Stopping) as error:
            self._outcomes.abort("RunSteps", error, context)

    def _open_lane(self, _: pb.OpenLaneRequest, caller: Caller) -> pb.OpenLaneResponse:
        if self._lanes is None:
            raise InvalidArgument(
                "lane is set, but this server offers none; start it with --lane-dir"
            )
        return self._lanes.offer()

    def _get_server_info(
        self, _: pb.GetServerInfoRequest, caller: Caller
    ) -> pb.GetServerInfoResponse:
        device, trust = self._host.device, self._host.trust
        native_fp8 = device.native_fp8 and device.native_fp8.name
        return pb.GetServerInfoResponse(
            version=VERSION,
            device=str(device.torch_device),
            device_name=device.name,
            arch=device.arch,
            compute_units=device.compute_units,
            native_fp8=encode_enum("native_fp8", pb.Dtype, native_fp8),
            backends=[encode_enum("backends", pb.Backend, name) for name in device.backends],
            decode_kernel=encode_enum("kernel", pb.AttentionKernel, self._host.decode_kernel),
            limits=self._host.limits,
            cache_bytes=self._registry.used_bytes(),
            forced_backend=encode_enum("backend", pb.Backend, trust.forced),
            graph_replay=encode_enum("graph_replay", pb.GraphReplay, self._dispatcher.graph_replay),
            graph_replay_failure=self._dispatcher.graph_failure,
            triton_version=triton_version(device),
            exclusions=[
                pb.Exclusion(
                    backend=encode_enum("backend", pb.Backend, name), variant=variant, reason=reason
                )
                for name, variant, reason in trust.exclusions()[-_LISTED_EXCLUSIONS:]
            ],
        )

    def create_cache(
        self, request: pb.CreateCacheRequest, caller: Caller
    ) -> pb.CreateCacheResponse:
        spec = parse_spec(request.spec)
        check_shapes(spec, request.warm)
        wanted = (request.name, spec, request.layers, request.num_blocks)
        self._registry.check_room(*wanted)  # So that a refusal need not wait for the device.
        with self._dispatcher.turn(caller):
            cache = self._registry.create(*wanted)
        try:
            self._warm(cache, request.warm, caller)
        except Exception:
            with self._dispatcher.turn(Caller(Stopwatch(), lambda: None), may_queue=True):
                self._registry.delete(cache.handle)
            raise
        return pb.CreateCacheResponse(cache=self._describe(cache))

    def _warm_cache(self, request: pb.WarmCacheRequest, caller: Caller) -> pb.WarmCacheResponse:
        cache = self._registry.find(request.handle)
        check_shapes(cache.spec, request.shapes)
        self._warm(cache, request.shapes, caller)
        return pb.WarmCacheResponse()

    def _warm(self, cache: Cache, shapes: Sequence[pb.CallShape], caller: Caller) -> None:
        for name, request in warmup_calls(cache.handle, cache.spec, shapes):
            self._dispatcher.run(name, request, caller)

    def _get_cache(self, request: pb.GetCacheRequest, caller: Caller) -> pb.GetCacheResponse:
        return pb.GetCacheResponse(cache=self._describe(self._registry.named(request.name)))

    def _list_caches(self, _: pb.ListCachesRequest, caller: Caller) -> pb.ListCachesResponse:
        return pb.ListCachesResponse(caches=map(self._describe, self._registry.all()))

    def _delete_cache(
        self, request: pb.DeleteCacheRequest, caller: Caller
    ) -> pb.DeleteCacheResponse:
        with self._dispatcher.turn(caller):
            self._registry.delete(request.handle)
        return pb.DeleteCacheResponse()

    def _describe(self, cache: Cache) -> pb.CacheInfo:
        return pb.CacheInfo(
            handle=cache.handle,
            spec=cache.spec.message(),
            layers=cache.layers,
            num_blocks=cache.num_blocks,
            block_bytes=cache.spec.layout.block_bytes,
            block_format_version=blocks.BLOCK_FORMAT_VERSION,
            blocks_per_transfer=blocks.blocks_per_transfer(self._host, cache),
        )


def _check_present(context: grpc.ServicerContext) -> None:
    if not context.is_active():
        # A caller hangs up when its own clock says so, which may be just before ours does.
        reason = Expired if context.time_remaining() < 0.1 else Cancelled
        raise reason("the caller left while the call waited")
