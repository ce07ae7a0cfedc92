"""Streams and lanes as docs/protocol.md describes them, with none of the client's care."""

import mmap
import queue
import select
import socket
import struct
import time
from contextlib import contextmanager

from mqa_client.transport.lanes import enter_lane
from mqa_client.wire import SERVICE
from mqa_client.wire import bound as wire
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.codecs import SharedMemoryCodec
from mqa_client.wire.steps import LaneMemory, frame, frame_size, layer_tensor, receive

PATHS = ["stream", "lane", "tcp"]
PATIENCE = 60


def _scalar(request, name):
    cache = name.removesuffix("_layer")
    return getattr(request, name) if cache == name else getattr(request, cache).layer


class RawLink:
    codec = None
    """Of the memory that a lane shares for the tensors of messages."""

    def __init__(self):
        self.memory = memoryview(mmap.mmap(-1, wire.MEMORY_BYTES))

    def exchange(self, data):
        self.send(data)
        return self.receive()

    def write_bound(self, binding, number, layer, request):
        """`request` is the call that was bound, with its tensors' data in it."""
        scalars = [_scalar(request, name) for name in binding.scalars]
        self.end, self.places = binding.request_end, [place.offset for place in binding.tensors]
        prefix = wire.prefix(wire.REQUEST_AT, self.end)
        self.memory[wire.REQUEST_AT : wire.REQUEST_HEADER_AT] = prefix
        wire.REQUEST.pack_into(self.memory, wire.REQUEST_HEADER_AT, number, layer, 0, 0)
        struct.pack_into(f"<{len(scalars)}d", self.memory, wire.SCALARS_AT, *scalars)
        for place in binding.tensors:
            data = layer_tensor(request, place.name).data
            self.memory[place.offset : place.offset + len(data)] = data

    def bound_message(self):
        return bytes(self.memory[wire.REQUEST_AT + wire.FRAME_BYTES : self.end])

    def call_bound(self):
        """A response if it did not run. Otherwise None, and its results are in `memory`."""
        response = pb.RunStepsResponse.FromString(self.exchange(self.bound_message()))
        if not (reply := response.bound_reply):
            return response
        self.memory[wire.REPLY_HEADER_AT : wire.REPLY_HEADER_AT + len(reply)] = reply
        return None


class RawStream(RawLink):
    def __init__(self, channel):
        super().__init__()
        requests = queue.SimpleQueue()
        run_steps = channel.stream_stream(f"/{SERVICE}/RunSteps")
        self.send, self.replies = requests.put, run_steps(iter(requests.get, None), PATIENCE)

    def receive(self):
        return next(self.replies)


class RawLane(RawLink):
    def __init__(self, peer):
        super().__init__()
        self.peer = peer

    def send(self, data):
        self.peer.sendall(frame(data))

    def receive(self):
        return receive(self.peer, frame_size(self.peer))


class RawSharedLane(RawLane):
    def __init__(self, peer, shared):
        super().__init__(peer)
        self.shared, self.memory = shared, shared.bound
        self.codec, self.words = SharedMemoryCodec(shared.general), shared.bound.cast("I")

    def receive(self):
        while not (reply := super().receive()):
            pass
        return reply

    def call_bound(self):
        self.words[wire.REQUESTED] = number = self.words[wire.REQUESTED] + 1
        self.peer.sendall(wire.BELL)
        deadline = time.monotonic() + PATIENCE
        while self.words[wire.DONE] != number:
            assert time.monotonic() < deadline
            if select.select([self.peer], [], [], 1e-3)[0]:
                return pb.RunStepsResponse.FromString(self.receive())
        return None


@contextmanager
def raw_link(channel, path):
    if path == "stream":
        link = RawStream(channel)
        try:
            yield link
        finally:
            link.send(None)
        return
    request = pb.OpenLaneRequest(bound_calls=True, tcp=path == "tcp").SerializeToString()
    offer = pb.OpenLaneResponse.FromString(channel.unary_unary(f"/{SERVICE}/OpenLane")(request))
    if path == "tcp":
        with socket.create_connection(("127.0.0.1", offer.port), PATIENCE) as peer:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer.sendall(offer.token)
            receive(peer, 1)
            yield RawLane(peer)
        return
    with socket.socket(socket.AF_UNIX) as peer:
        memory = LaneMemory.of(enter_lane(peer, offer), offer.size, offer.bound_offset)
        peer.settimeout(PATIENCE)
        yield RawSharedLane(peer, memory)
