"""Links: the long-lived streams and lanes that carry kernel calls and transfers."""

import itertools
import mmap
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mqa_client.calling import Offer, Rpc
from mqa_client.errors import DeadlineExceeded, Unavailable, from_failure
from mqa_client.transport.forks import LOCK
from mqa_client.wire import bound as wire
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.buffers import Buffer
from mqa_client.wire.codecs import AttachmentCodec, SharedMemoryCodec, TensorCodec, decode
from mqa_client.wire.steps import STEPS_PER_STREAM, LaneMemory, layer_tensor
from mqa_client.wire.tensors import Array

_CALL_FIELDS = {f.message_type: f.name for f in pb.RunStepsRequest.DESCRIPTOR.fields}
"""The field of `RunStepsRequest` that holds each type of request."""


class Link:
    """A stream or a lane. It carries one call at a time; calls in flight together get one each."""

    def __init__(self, memory: LaneMemory | None = None) -> None:
        self._memory = None if memory is None else memory.general
        self.takes_large = False
        """Whether the server is known to take transfers, and `large_messages`."""
        self.is_one_off = False
        """A stream for one large call. Kept idle, it would take one of `max_streams` for good."""
        self._into: Array | None = None
        shared = None if memory is None else memory.bound
        self.bound_memory = shared or memoryview(
            mmap.mmap(-1, wire.MEMORY_BYTES, access=mmap.ACCESS_COPY)
        )
        """Its pages cost nothing until they are used."""
        self._words = None if shared is None else shared.cast("I")
        """Of `bound_memory`, if the server shares it."""
        self.bindings: list[Any] = [None] * wire.BINDINGS_PER_LINK
        self.fences = itertools.count(secrets.randbits(62) + 1)
        self._offered = self._sequence = 0
        self._offer: Offer | None = None
        self._steps: list[pb.Step | None] = [None] * STEPS_PER_STREAM
        self._opened = 0
        self._places = [0] * wire.BINDINGS_PER_LINK
        """Where each binding's step was opened."""
        self.pid = os.getpid()
        self.unpin: Callable[[], object] | None = None
        """Set once `bound_memory` has been pinned for a GPU."""

    def send_bound(self, end: int, timeout: float | None) -> None:
        """Starts the call that lies in `bound_memory`, up to `end`."""
        raise NotImplementedError

    def _publish(self, words: memoryview) -> None:
        words[wire.REQUESTED] = self._sequence = self._sequence % 0xFFFFFFFF + 1

    def is_open(self) -> bool:
        raise NotImplementedError

    def close(self) -> None:
        if self.pid == os.getpid():
            # They and the link refer to each other.
            self.bindings = [None] * wire.BINDINGS_PER_LINK
            self._close()
            if self.unpin is not None:
                self.unpin()

    def _close(self) -> None:
        raise NotImplementedError

    def disown(self) -> None:
        """In a forked child, lets go of the parent's link without disturbing it."""

    def pack(self, rpc: Rpc, step: pb.Step | None) -> list[Buffer]:
        # 0 would mean no deadline.
        message = pb.RunStepsRequest(timeout=0 if rpc.timeout is None else max(rpc.timeout, 1e-9))
        message.large_messages, self._into = True, rpc.into
        request = getattr(message, _CALL_FIELDS[rpc.request.DESCRIPTOR])
        request.CopyFrom(rpc.request)
        if step is not None:
            self._name(step, message)
        self._offer = offer = rpc.offer
        if offer is not None:
            offer.link, offer.number = self, self._offered % wire.BINDINGS_PER_LINK
            message.bind, self._offered = offer.number, self._offered + 1
            self._places[offer.number] = message.step
            with LOCK:
                self.bindings[offer.number] = offer
        if self._memory is None:
            return parts(message, request, rpc, AttachmentCodec())
        codec = SharedMemoryCodec(self._memory, may_attach=self.takes_large)
        return parts(message, request, rpc, codec)

    def _name(self, step: pb.Step, message: pb.RunStepsRequest, ended: int | None = None) -> None:
        """Also opens the step, unless this link has carried it.

        It then takes the place `ended`, if given. A step that loses its place is opened again.
        """
        index = next((i for i, known in enumerate(self._steps) if known is step), None)
        if index is None:
            if (index := ended) is None:
                index, self._opened = self._opened % STEPS_PER_STREAM, self._opened + 1
            self._steps[index] = step
            message.open.CopyFrom(step)
        message.step = index

    def forget_steps(self) -> None:
        """After any failure, as the server drops its steps if it cannot read a call."""
        self._steps = [None] * STEPS_PER_STREAM

    def pack_advance(self, bound: Any, step: pb.Step, timeout: float | None) -> list[Buffer]:
        self.bindings[bound.number] = None
        message = pb.RunStepsRequest(advance=bound.number, timeout=timeout)
        # Replacing the ended step frees its memory, which is reused while the CPU still caches it.
        self._name(step, message, self._places[bound.number])
        self._places[bound.number] = message.step
        return [message.SerializeToString()]

    def unpack_advance(self, bound: Any, data: Buffer) -> Any:
        """The call for the new step, or None. The general way will meet any error again."""
        response = pb.RunStepsResponse.FromString(bytes(data))
        if response.HasField("advanced"):
            self.bindings[bound.number] = bound.advanced(response.advanced.split_kv)
        elif response.HasField("failure"):
            self.forget_steps()
        return self.bindings[bound.number]

    def unpack(self, data: Buffer) -> Any:
        """Without shared memory, `data` may lack an attachment that is already in `Rpc.into`."""
        (response, codec), into, self._into = decode(pb.RunStepsResponse, data), self._into, None
        if codec.memory is None:
            codec.memory = self._memory or (None if into is None else into.data)
        outcome = getattr(response, response.WhichOneof("outcome") or "failure")
        if isinstance(outcome, pb.Failure):
            self.forget_steps()
        if self._offer is not None and response.HasField("binding"):
            self._offer.binding = pb.Binding()
            self._offer.binding.CopyFrom(response.binding)  # A part would keep all of the response.
        self._offer = None
        return with_tensors(outcome, codec, into)


def close_all(links: list[Any]) -> None:
    while links:
        links.pop().close()


def raise_if_failed(outcome: tuple[Any, dict[str, Array]]) -> tuple[Any, dict[str, Array]]:
    if isinstance(failure := outcome[0], pb.Failure):
        raise from_failure(failure)
    return outcome


@contextmanager
def closing_on_error(link: Link) -> Iterator[None]:
    try:
        yield
    except BaseException:
        link.close()  # Its reply may still come, and would be taken for the next call's.
        raise


@contextmanager
def link_errors() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise DeadlineExceeded("no reply came in time") from None
    except (OSError, EOFError) as error:
        raise Unavailable(f"the link to the server failed: {error}") from error


def parts(message: Any, request: Any, rpc: Rpc, codec: TensorCodec) -> list[Buffer]:
    """`request` is `message`, or the call inside it."""
    if rpc.tensors:
        codec.place((layer_tensor(request, name), x) for name, x in rpc.tensors.items())
    return codec.parts(message)


def with_tensors(
    reply: Any, codec: TensorCodec, into: Array | None
) -> tuple[Any, dict[str, Array]]:
    fields = reply.ListFields()
    return reply, {f.name: codec.take(x, into) for f, x in fields if type(x) is pb.Tensor}
