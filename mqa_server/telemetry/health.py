"""Whether the server is alive and ready, for HTTP probes and for gRPC's health service.

It is alive while its device works. It is ready when it is alive, warm and not draining.
"""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from mqa_client.wire import SERVICE

log = logging.getLogger(__name__)


class _StandardServices(health.HealthServicer, reflection.ReflectionServicer):
    """gRPC's health and reflection. Their streams never end, and would keep a drain waiting."""

    def __init__(self) -> None:
        health.HealthServicer.__init__(self)
        names = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.ReflectionServicer.__init__(self, names)
        self.streams: set[grpc.ServicerContext] = set()

    def Watch(self, request: Any, context: Any, send_response_callback: Any = None) -> Any:
        return super().Watch(request, self._tracked(context), send_response_callback)

    def ServerReflectionInfo(self, request_iterator: Any, context: Any) -> Any:
        return super().ServerReflectionInfo(request_iterator, self._tracked(context))

    def _tracked(self, context: grpc.ServicerContext) -> grpc.ServicerContext:
        self.streams.add(context)
        if not context.add_callback(partial(self.streams.discard, context)):
            self.streams.discard(context)
        return context


class Health:
    def __init__(self, failure: Callable[[], str | None]) -> None:
        """`failure` says why the device takes no more work, if it does not."""
        self.servicer = _StandardServices()
        self._failure = failure
        self._phase: Literal["warming up", "ready", "draining"] = "warming up"

    @property
    def is_alive(self) -> bool:
        return self._failure() is None

    @property
    def is_ready(self) -> bool:
        return self.is_alive and self._phase == "ready"

    def add_to(self, server: grpc.Server) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self.servicer, server)
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(self.servicer, server)

    def end_streams(self) -> None:
        for stream in self.servicer.streams.copy():
            stream.cancel()

    def set_ready(self) -> None:
        self._phase = "ready"
        self.servicer.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)

    def set_draining(self) -> None:
        self._phase = "draining"
        self.servicer.enter_graceful_shutdown()
        log.info("draining")

    def with_probes(self, metrics: WSGIApplication) -> WSGIApplication:
        """Probes use the metrics port: Kubernetes' gRPC probes speak no TLS."""

        def app(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
            passes = {"/livez": self.is_alive, "/readyz": self.is_ready}.get(environ["PATH_INFO"])
            status, text = "404 Not Found", "the pages are /metrics, /livez and /readyz"
            if passes is not None:
                status = "200 OK" if passes else "503 Service Unavailable"
                text = self._failure() or self._phase
            elif environ["PATH_INFO"] in ("/", "/metrics", "/metrics/"):
                return metrics(environ, start_response)
            start_response(status, [("Content-Type", "text/plain; charset=utf-8")])
            return [f"{text}\n".encode()]

        return app
