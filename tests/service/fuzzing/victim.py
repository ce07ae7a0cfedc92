"""A real server whose every answer is checked against what the contract promises of any input."""

import queue
import socket
from contextlib import contextmanager
from typing import NamedTuple

import grpc
import torch

from mqa_client.transport.lanes import enter_lane
from mqa_client.wire import SERVICE
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.codecs import SharedMemoryCodec, TensorCodec, decode
from mqa_client.wire.steps import frame, frame_size, receive
from tests.service.fuzzing.seeds import BLOCKS, LAYERS, SPECS, seed_requests

REFUSALS = {
    "INVALID_ARGUMENT",
    "RESOURCE_EXHAUSTED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "FAILED_PRECONDITION",
    "CANCELLED",  # A fence's id was abandoned.
    "DEADLINE_EXCEEDED",  # A stream's message had a timeout.
}
READERS = {"GetServerInfo", "GetCache", "ListCaches", "WarmCache", "ExportBlocks", "OpenLane"}
STATUSES = {code.value[0]: code.name for code in grpc.StatusCode}
PATIENCE = 60


class Outcome(NamedTuple):
    status: str
    message: str = ""
    results: dict | None = None
    """The shape and bytes of each tensor in the reply."""
    changed: dict | None = None
    """What the caches that the call changed now hold."""


class Victim:
    """It reads the caches' memory, and puts it back after each call: RPCs would be too slow."""

    def __init__(self, channel, registries):
        self._channel = channel
        caches = []
        for name, spec in SPECS.items():
            request = pb.CreateCacheRequest(name=name, spec=spec, layers=LAYERS, num_blocks=BLOCKS)
            reply = self._method("CreateCache")(request.SerializeToString())
            caches.append(pb.CreateCacheResponse.FromString(reply).cache)
        self.seeds = seed_requests(caches)
        (self._registry,) = registries
        self._caches = {cache.handle.name: cache for cache in self._registry.all()}
        dice = torch.Generator().manual_seed(0)
        self._pools = {
            n: c.pool.random_(64, generator=dice).clone() for n, c in self._caches.items()
        }
        self._pristine = self._contents()

    def call(self, name, data):
        answer = self._method(name)
        try:
            reply = answer(data, timeout=PATIENCE)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:  # The server hangs.
                raise
            return self._judged(Outcome(error.code().name, error.details()))
        kind = getattr(pb, f"{name}Response")
        has_attachment = "attachment" in kind.DESCRIPTOR.fields_by_name
        parsed = decode(kind, reply) if has_attachment else (kind.FromString(reply), TensorCodec())
        outcome = self._judged(_success(*parsed))
        assert not (name in READERS and outcome.changed)
        return outcome

    @contextmanager
    def stream(self):
        """Yields a function from a request's bytes to its outcome."""
        requests = queue.SimpleQueue()
        run_steps = self._channel.stream_stream(f"/{SERVICE}/RunSteps")
        replies = run_steps(iter(requests.get, None), timeout=PATIENCE)

        def send(data):
            requests.put(data)
            return self._step_outcome(*decode(pb.RunStepsResponse, next(replies)))

        try:
            yield send
        finally:
            requests.put(None)
        assert not list(replies)

    @contextmanager
    def lane(self):
        """Yields such a function, and the lane's codec."""
        offer = pb.OpenLaneResponse.FromString(self._method("OpenLane")(b""))
        with socket.socket(socket.AF_UNIX) as peer:
            codec = SharedMemoryCodec(memoryview(enter_lane(peer, offer)))
            peer.settimeout(PATIENCE)

            def send(data):
                peer.sendall(frame(data))
                response = pb.RunStepsResponse.FromString(receive(peer, frame_size(peer)))
                return self._step_outcome(response, codec)

            yield send, codec

    def _method(self, name):
        return self._channel.unary_unary(f"/{SERVICE}/{name}")

    def _step_outcome(self, response, codec):
        if response.HasField("failure"):
            return self._judged(Outcome(STATUSES[response.failure.code], response.failure.message))
        return self._judged(_success(getattr(response, response.WhichOneof("outcome")), codec))

    def _contents(self):
        return {cache.handle.name: cache.pool.numpy().tobytes() for cache in self._registry.all()}

    def _judged(self, outcome):
        before, after = self._pristine, self._contents()
        changed = {n: after.get(n) for n in before | after if before.get(n) != after.get(n)}
        self._registry._caches = self._caches
        for name in changed.keys() & self._caches.keys():
            self._caches[name].pool.copy_(self._pools[name])

        if outcome.status != "OK":
            assert outcome.status in REFUSALS, outcome
            assert outcome.message
            assert not list(changed), outcome
        assert len(changed) <= 1
        return outcome._replace(changed=changed)


def _success(reply, codec):
    arrays = {f.name: codec.take(x) for f, x in reply.ListFields() if isinstance(x, pb.Tensor)}
    return Outcome("OK", results={name: (x.shape, x.tobytes()) for name, x in arrays.items()})
