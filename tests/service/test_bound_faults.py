"""What holds for every call holds for a bound one: when its client, server or device fails."""

import asyncio
import random
import select
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from socketserver import BaseServer
from types import SimpleNamespace

import grpc
import pytest

from benchmarks.processes import ServerProcess
from mqa_client import AsyncClient, Client, DeadlineExceeded, Unavailable
from mqa_client.transport import blocking
from mqa_client.wire import bound as wire
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.steps import FRAME_HEADER, frame, frame_size, receive
from mqa_client.wire.tensors import encode_tensor
from mqa_kernels.indexer import torch_backend
from mqa_server.engine.staging import Staging
from mqa_server.transport import frames, listener
from mqa_server.transport.bindings import Bindings
from mqa_server.transport.streams import Stream
from tests.service.faulty import Order, illegal_access
from tests.service.fuzzing.links import PATHS, raw_link
from tests.service.support import index_call, keys_with_logits, metric, wait_until
from tests.support import ROOT

LANES = {"stream": False, "lane": True, "tcp": "tcp"}
LAYER = index_call(block_tables=None, context_lens=None)
BATCH = {"block_tables": [[0, 1]], "context_lens": [3], "slots": [2]}
GPU = pytest.param("cuda", marks=pytest.mark.gpu)

every_path = pytest.mark.parametrize("path", PATHS)
every_device = pytest.mark.parametrize("device", ["cpu", GPU])
pytestmark = pytest.mark.filterwarnings(
    "error::pytest.PytestUnhandledThreadExceptionWarning",
    "error::pytest.PytestUnraisableExceptionWarning",
)


class Scene:
    """A server with a cache whose logits are 1, 2 and 4, and a plain client of it."""

    def __init__(self, stack, server):
        self.stack, self.server = stack, server
        self.pool = ThreadPoolExecutor(8)
        stack.callback(self.pool.shutdown, wait=False)
        client = stack.enter_context(Client(server.address, retries=0))
        self.cache = client.create_index_cache("index", layers=1, num_blocks=2)
        self.cache.write(layer=0, keys=keys_with_logits(1, 2, 4), slots=range(3))

    def logits(self):
        return self.cache.logits(**index_call()).logits[0].tolist()

    def bound(self, path):
        """A bound call, and on a GPU a captured one, that writes the last logit and gives all."""
        client = self.stack.enter_context(Client(self.server.address, lane=LANES[path], retries=0))
        step, self.latest_client = client.index_cache("index").step(**BATCH), client

        def call(last=4, **changes):
            result = step.logits(**LAYER | changes, keys=keys_with_logits(last))
            return result.logits[0].tolist()

        for _ in range(5):
            assert call() == [1, 2, 4]
        return call

    def raw(self, path):
        channel = self.stack.enter_context(grpc.insecure_channel(self.server.address))
        return self.stack.enter_context(raw_link(channel, path))

    def message(self, **options):
        """Opens a step and binds its logits. Returns the message and its call."""
        given = index_call()
        queries, batch = (
            {name: encode_tensor(name, given[name]) for name in names}
            for names in (("q", "weights"), ("block_tables", "context_lens"))
        )
        cache = {"resident": self.cache._layer(0)}
        call = pb.LogitsRequest(cache=cache, queries=queries, **options)
        return pb.RunStepsRequest(step=0, open={"batch": batch}, bind=0, logits=call), call

    def queued(self, call, *arguments):
        depth = metric(self.server, "mqa_queue_depth")
        future = self.pool.submit(call, *arguments)
        wait_until(lambda: metric(self.server, "mqa_queue_depth") > depth)
        return future

    def wait_for_links(self, count):
        wait_until(lambda: metric(self.server, "mqa_streams") == count)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("l")


@pytest.fixture
def start(serve, folder, monkeypatch):
    # Otherwise the metrics port takes half a second to close.
    monkeypatch.setattr(BaseServer.serve_forever, "__defaults__", (0.01,))
    with ExitStack() as stack:

        def start(device="cpu", **settings):
            server = serve(device, lane_dir=folder, lane_port=0, lane_bytes=4096, **settings)
            return Scene(stack, stack.enter_context(server))

        yield start


@contextmanager
def holding(owner, name):
    """The next call of this function waits until the block ends. Yields a wait for its start."""
    entered, release, original = threading.Event(), threading.Event(), getattr(owner, name)

    def held(*arguments):
        if not entered.is_set():
            entered.set()
            release.wait(30)
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, held)
        try:
            yield lambda: wait_until(entered.is_set)
        finally:
            release.set()


@contextmanager
def on_the_device(scene, call):
    """Yields the call's future, and keeps it inside its kernel."""
    with holding(torch_backend, "logits") as wait_for_it:
        future = scene.pool.submit(call)
        wait_for_it()
        yield future


@every_device
def test_a_client_that_scribbles_on_its_lane_harms_no_other(start, device):
    scene, dice, done = start(device), random.Random(0), threading.Event()
    others, link = [scene.bound(path) for path in PATHS], scene.raw("lane")
    message, call = scene.message()
    binding = pb.RunStepsResponse.FromString(link.exchange(message.SerializeToString())).binding
    link.write_bound(binding, 0, 0, call)
    assert [link.call_bound() for _ in range(5)] == [None] * 5
    regions = [(0, 128), (wire.REQUEST_AT, wire.TENSORS_AT), (wire.TENSORS_AT, link.end)]
    regions.append((wire.REPLY_AT, wire.RESULTS_AT + 64))

    def scribble():
        while not done.wait(1e-4):
            link.write_bound(binding, 0, 0, call)
            link.words[wire.REQUESTED] = dice.getrandbits(32)
            link.peer.sendall(wire.BELL if dice.random() < 0.9 else as_frame)
            for _ in range(4):
                time.sleep(0)  # Lets the server get further into the call.
                at = dice.randrange(*dice.choice(regions))
                link.memory[at : at + 8] = link.shared.general[:8] = dice.randbytes(8)
            while select.select([link.peer], [], [], 0)[0]:
                receive(link.peer, frame_size(link.peer))

    def calls_made():
        return metric(scene.server, "mqa_requests_total", operation="Logits", status="OK")

    as_frame, before, rounds = frame(message.SerializeToString()), calls_made(), 0
    scribbler = scene.pool.submit(scribble)
    try:
        while calls_made() < before + 3 * rounds + 100 and not scribbler.done() and rounds < 5000:
            for _ in range(10):
                assert [other() for other in others] == [[1, 2, 4]] * 3
            rounds += 10
    finally:
        done.set()
    scribbler.result()
    assert rounds < 5000
    assert metric(scene.server, "mqa_requests_total", status="INTERNAL") == 0
    assert metric(scene.server, "mqa_graph_replay_enabled") == (device == "cuda")
    link.peer.close()
    scene.wait_for_links(3)


def test_a_client_that_stalls_or_dies_in_mid_call_holds_up_no_one(start):
    scene = start()
    others = [scene.bound(path) for path in PATHS]
    command = [sys.executable, ROOT / "tests/service/writer.py", scene.server.address]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    writer = subprocess.Popen(command, env={"PYTHONPATH": str(ROOT / "client")}, **pipes)
    scene.stack.enter_context(writer)
    scene.stack.callback(writer.kill)
    writer.stdin.write("4\n4\n")
    assert [writer.stdout.readline() for _ in range(2)] == ["4 4 4\n"] * 2

    def queue_writes(number):
        print(number, file=writer.stdin)
        wait_until(lambda: metric(scene.server, "mqa_queue_depth") == 3)

    with on_the_device(scene, scene.logits):
        queue_writes(8)
        writer.send_signal(signal.SIGSTOP)
    assert scene.logits() == [1, 2, 8]
    assert [other(2) for other in others] == [[1, 2, 2]] * 3
    writer.send_signal(signal.SIGCONT)
    assert writer.stdout.readline() == "8 8 8\n"

    with on_the_device(scene, scene.logits):
        queue_writes(16)
        writer.kill()
        streams = [*scene.server._streams._hang_ups]
        wait_until(lambda: sum(not stream._is_connected() for stream in streams) == 3)
    scene.wait_for_links(3)
    assert scene.logits() == [1, 2, 2]
    assert metric(scene.server, "mqa_requests_total", status="CANCELLED") == 3


def test_half_a_frame_and_an_unread_reply_hold_only_their_own_lanes(start):
    scene = start(drain_seconds=0.2)
    others = [scene.bound(path) for path in PATHS]
    for path in ("lane", "tcp"):
        for stalled in (b"\1", FRAME_HEADER.pack(999) + b"z", FRAME_HEADER.pack(2**32 - 1)):
            scene.raw(path).peer.sendall(stalled)
    before = metric(scene.server, "mqa_requests_total", operation="Logits")
    for path in PATHS:  # No socket holds 32 MiB.
        scene.raw(path).send(scene.message(width=1 << 23)[0].SerializeToString())
    wait_until(lambda: metric(scene.server, "mqa_requests_total", operation="Logits") == before + 3)
    assert [other() for other in others] == [[1, 2, 4]] * 3
    assert metric(scene.server, "mqa_streams") == 12
    scene.server.stop()
    assert scene.server.failure is None
    wait_until(lambda: all(thread.name != "mqa-lane" for thread in threading.enumerate()))


def test_every_waiting_client_gets_unavailable_when_the_server_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(blocking, "SPIN_SECONDS", 60)  # The last lane to wait spins. Others sleep.
    flags, env = ("--device=cpu", "--backend=torch"), {"GATE": str(tmp_path / "gate")}
    with ExitStack() as stack:
        server = stack.enter_context(ServerProcess(*flags, env=env, module="tests.service.faulty"))
        scene, bound, go = Scene(stack, server), threading.Semaphore(0), threading.Event()

        async def awaited(path):
            async with AsyncClient(server.address, lane=LANES[path], retries=0) as client:
                step = (await client.index_cache("index")).step(**BATCH)
                await step.logits(**LAYER)
                bound.release()
                go.wait(30)
                await step.logits(**LAYER)

        waiting = [scene.pool.submit(asyncio.run, awaited(path)) for path in PATHS]
        assert all(bound.acquire(timeout=30) for _ in PATHS)
        first, *calls = (scene.bound(path) for path in ("lane", "stream", "tcp", "lane"))
        order = LAYER["weights"] + float(Order.WAIT) - 1
        waiting.append(scene.pool.submit(first, weights=order))
        wait_until(lambda: metric(server, "mqa_device_busy_seconds") > 0.05)
        go.set()
        wait_until(lambda: metric(server, "mqa_queue_depth") == 3)
        waiting += [scene.queued(call) for call in calls]
        server.kill()
        assert [type(call.exception(20)) for call in waiting] == [Unavailable] * 7


@pytest.mark.parametrize(("path", "spin"), [("lane", 60), ("lane", 0), ("tcp", 60), ("stream", 0)])
def test_a_sticky_error_reaches_the_bound_calls_that_run_and_wait(start, monkeypatch, path, spin):
    scene = start()
    culprit, other = scene.bound(path), scene.bound(path)
    monkeypatch.setattr(blocking, "SPIN_SECONDS", spin)
    with on_the_device(scene, culprit) as running:
        waiting = scene.queued(other)
        monkeypatch.setattr(Staging, "wait", illegal_access)
    for call in (running.result, waiting.result, culprit, other):
        with pytest.raises(Unavailable, match=r"the device has failed.*illegal memory"):
            call()


@every_path
def test_the_watchdog_ends_a_bound_call_that_hangs(start, path):
    scene = start()
    culprit, other = scene.bound(path), scene.bound(path)
    with on_the_device(scene, culprit) as hung:
        waiting = scene.queued(other)
        scene.server._queue._busy_since -= 300
        with pytest.raises(Unavailable, match="hung for hang_seconds, 300"):
            waiting.result(20)
        assert isinstance(hung.exception(20), Unavailable)
        with pytest.raises(Unavailable, match="hung for hang_seconds, 300"):
            other()


def test_a_drain_finishes_the_bound_calls_under_way_and_takes_no_more(start):
    scene = start()
    first, idle, calls = scene.bound("lane"), *([scene.bound(p) for p in PATHS] for _ in range(2))
    with on_the_device(scene, first) as running:
        waiting = [scene.queued(call, last) for call, last in zip(calls, (8, 16, 32), strict=True)]
        stopped = scene.pool.submit(scene.server.stop)
        scene.wait_for_links(4)
        for call in idle:
            with pytest.raises(Unavailable):
                call()
    assert [call.result()[2] for call in (running, *waiting)] == [4, 8, 16, 32]
    stopped.result()


def test_results_count_even_if_the_lane_closes_right_after_them(start, monkeypatch):
    """A drain closes it. The client may find that out before it has looked at the memory again."""
    scene = start()
    call = scene.bound("lane")
    monkeypatch.setattr(blocking, "SPIN_SECONDS", 60)
    (lane,) = scene.latest_client._transport._idle
    readable, is_descheduled = lane._readable, threading.Event()
    lane._readable = SimpleNamespace(
        poll=lambda timeout: readable.poll(None if is_descheduled.is_set() else timeout)
    )
    with on_the_device(scene, call) as running:
        is_descheduled.set()
        stopped = scene.pool.submit(scene.server.stop)
        wait_until(lambda: all(x.is_stopping for x in [*scene.server._streams._hang_ups]))
    assert running.result() == [1, 2, 4]
    stopped.result()


@every_device
@every_path
def test_an_abandoned_bound_write_never_lands_after_the_next(start, monkeypatch, device, path):
    """It is delayed on its way, and the server has not yet heard that its client gave up."""
    scene = start(device)
    monkeypatch.setattr(Stream, "_presence_check", lambda *_: lambda: None)
    write = scene.bound(path)
    with holding(Bindings, "run") as wait_for_it:
        with pytest.raises(DeadlineExceeded):
            write(8, timeout=0.1)
        wait_for_it()
        assert write(16) == write(16) == [1, 2, 16]
    wait_until(lambda: metric(scene.server, "mqa_requests_total", status="CANCELLED") == 1)
    assert scene.logits() == [1, 2, 16]


def test_an_idle_server_makes_no_polls(start, monkeypatch):
    polls, asleep = [], set()

    class Counted:
        def __init__(self):
            self._poll = select.poll()
            self.register = self._poll.register

        def poll(self, timeout=None):
            polls.append(timeout)
            if timeout != 0:
                asleep.add(self)
            ready = self._poll.poll(timeout)
            asleep.discard(self)
            return ready

    for module in (frames, listener):
        monkeypatch.setattr(module, "select", SimpleNamespace(**vars(select) | {"poll": Counted}))
    monkeypatch.setattr(listener, "HANDSHAKE_SECONDS", 60)
    calls = [*map(start().bound, PATHS)]
    for call in calls:
        assert call() == [1, 2, 4]
        time.sleep(0.02)  # A bell may still be on its way.
        wait_until(lambda: len(asleep) == 4)  # Two lanes and two listeners.
        count = len(polls)
        time.sleep(0.15)
        assert len(polls) == count
