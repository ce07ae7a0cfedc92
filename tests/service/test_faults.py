"""Each test has a server in a process of its own, which it breaks, floods, stops or kills."""

import asyncio
import os
import queue
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from tempfile import TemporaryDirectory

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.processes import ServerProcess
from mqa_client import (
    AsyncClient,
    Client,
    MqaError,
    ResourceExhausted,
    StaleHandle,
    Unavailable,
)
from mqa_client.errors import from_rpc_error
from mqa_client.wire import SERVICE
from tests.service.faulty import Order
from tests.service.support import index_call, keys_with_logits, metric, probe, wait_until

WRITE = {"layer": 0, "keys": keys_with_logits(1, 2, 4), "slots": [0, 1, 2]}
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


class Scene:
    """A faulty server, and a client with a cache on it."""

    def __init__(self, stack, gate):
        self._stack, self.gate = stack, gate

    def launch(self, *flags, device="cpu", **env):
        # The other back ends' calls become graphs, which take no orders.
        flags = (f"--device={device}", "--backend=torch", *flags)
        env |= {"GATE": str(self.gate)}
        self.server = ServerProcess(*flags, env=env, module="tests.service.faulty")
        return self._stack.enter_context(self.server)

    def start(self, *flags, lane=False, **settings):
        if lane:
            flags += (f"--lane-dir={self._stack.enter_context(TemporaryDirectory())}",)
        address = self.launch(*flags, **settings).address
        self.client = self._stack.enter_context(Client(address, retries=0, lane=lane))
        self.cache = self.client.create_index_cache("index", layers=1, num_blocks=2)
        self.cache.write(**WRITE)
        assert self.is_intact()
        self.pool = ThreadPoolExecutor(64)
        self._stack.callback(self.pool.shutdown, wait=False)
        return self.server

    def order(self, order):
        """Returns when the call has the device. It keeps it until the gate opens."""
        call = self.pool.submit(
            self.cache.logits, **index_call(weights=np.full((1, 8), float(order)))
        )
        wait_until(lambda: metric(self.server, "mqa_device_busy_seconds") > 0.05)
        return call

    def queue_write(self):
        depth = metric(self.server, "mqa_queue_depth")
        call = self.pool.submit(self.cache.write, **WRITE)
        wait_until(lambda: metric(self.server, "mqa_queue_depth") > depth)
        return call

    def is_intact(self):
        return self.cache.logits(**index_call()).logits.tolist() == [[1, 2, 4]]

    def grpc_says_serving(self):
        with grpc.insecure_channel(self.server.address) as channel:
            request = health_pb2.HealthCheckRequest(service=SERVICE)
            reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=10)
        return reply.status == reply.SERVING


@pytest.fixture
def scene(tmp_path):
    with ExitStack() as stack:
        yield Scene(stack, tmp_path / "gate")


@pytest.fixture
def warming(scene, tmp_path):
    config = tmp_path / "caches.toml"
    config.write_text(
        'version = 1\nindex_caches = [{name = "a", layers = 1, num_blocks = 2, warm = [{heads=8}]}]'
    )
    server = scene.launch(f"--config-file={config}", GATE_WARM_UP="1")
    server.wait_for("cache created")
    return server


def test_a_server_is_alive_while_it_warms_and_ready_after(scene, warming):
    assert probe(warming, "livez") == (200, "warming up")
    assert probe(warming, "readyz") == (503, "warming up")
    assert metric(warming, "mqa_ready") == 0
    scene.gate.touch()
    assert scene.grpc_says_serving()
    assert probe(warming, "readyz") == (200, "ready")
    assert metric(warming, "mqa_ready") == 1


def test_sigterm_ends_a_warm_up(warming):
    warming.terminate()
    assert warming.wait(30) == 0


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux gives a thread a process id")
def test_sigterm_ends_a_server_even_if_it_does_not_wake_the_main_thread(scene):
    server = scene.start()
    process = psutil.Process(server.pid)
    oldest_other = min(thread.id for thread in process.threads() if thread.id != server.pid)
    wait_until(lambda: process.status() == psutil.STATUS_SLEEPING)
    os.kill(oldest_other, signal.SIGTERM)
    assert server.wait(30) == 0


def test_sigterm_finishes_the_calls_under_way_and_takes_no_more(scene):
    server = scene.start()
    with scene.cache.step(block_tables=[[0, 1]], context_lens=[3]) as step:  # Leaves a stream open.
        step.logits(**index_call(block_tables=None, context_lens=None))
    running, waiting = scene.order(Order.WAIT), scene.queue_write()
    server.terminate()
    server.wait_for("draining")
    assert (probe(server, "livez")[0], probe(server, "readyz")) == (200, (503, "draining"))
    wait_until(lambda: metric(server, "mqa_streams") == 0)
    with pytest.raises(Unavailable):
        scene.cache.write(**WRITE, timeout=5)
    scene.gate.touch()
    assert running.result().logits.tolist() == [[1001, 2002, 4004]]
    assert waiting.result().queue > 0
    assert server.wait(30) == 0


def test_sigterm_ends_an_idle_stream_and_the_client_says_why(scene):
    server, requests = scene.start(), queue.SimpleQueue()
    stream = scene.client._transport._start("RunSteps", iter(requests.get, None), timeout=30)
    wait_until(lambda: metric(server, "mqa_streams") == 1)
    scene.order(Order.WAIT)  # Keeps the connection open. Its closing would give UNAVAILABLE.
    server.terminate()
    error = from_rpc_error(stream.exception())
    scene.gate.touch()
    requests.put(None)
    assert stream.code() == grpc.StatusCode.CANCELLED
    assert isinstance(error, Unavailable)
    assert "when it stops" in str(error)


def test_sigterm_finishes_a_long_call_on_a_lane(scene):
    server = scene.start("--max-scratch-bytes=150000", lane=True)
    weights = np.full((600, 8), float(Order.WAIT))
    call = index_call(600, [128] * 600, weights=weights)
    running = scene.pool.submit(scene.cache.select, **call, k=1)  # It pauses between row groups.
    wait_until(lambda: metric(server, "mqa_device_busy_seconds") > 0.05)
    server.terminate()
    server.wait_for("draining")
    scene.gate.touch()
    assert (running.result().indices == 2).all()
    assert server.wait(30) == 0


def test_a_drain_gives_up_on_a_hung_call(scene):
    server = scene.start("--drain-seconds=0.2")
    hung = scene.order(Order.WAIT)
    server.terminate()
    assert isinstance(hung.exception(), Unavailable)
    assert server.wait(30) == 1


def check_device_failed(scene, waiting, reason):
    server = scene.server
    for call in (waiting.result, scene.is_intact, scene.cache.delete):
        with pytest.raises(Unavailable, match=f"the device has failed.*{reason}"):
            call()
    assert (probe(server, "livez")[0], probe(server, "readyz")[0]) == (503, 503)
    assert reason in probe(server, "livez")[1]
    assert reason in server.wait_for("the device has failed")["error"]
    assert metric(server, "mqa_device_healthy") == metric(server, "mqa_queue_depth") == 0
    wait_until(lambda: not scene.grpc_says_serving())
    server.terminate()
    assert server.wait(30) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_sticky_error_fails_liveness_and_the_waiting_calls(scene, device):
    scene.start(device=device)
    culprit, waiting = scene.order(Order.BREAK_THE_DEVICE), scene.queue_write()
    scene.gate.touch()
    assert isinstance(culprit.exception(), Unavailable)
    check_device_failed(scene, waiting, "illegal memory" if device == "cpu" else "error")


def test_a_hung_call_fails_liveness_and_the_waiting_calls(scene):
    scene.start("--hang-seconds=5")
    scene.order(Order.WAIT)
    check_device_failed(scene, scene.queue_write(), "hung for hang_seconds, 5")


@pytest.mark.parametrize("device", DEVICES)
def test_running_out_of_memory_or_into_a_bug_fails_one_call(scene, device):
    server = scene.start(f"--max-cache-bytes={2**60}", device=device)
    starved, waiting = scene.order(Order.RUN_OUT_OF_MEMORY), scene.queue_write()
    scene.gate.touch()
    with pytest.raises(ResourceExhausted, match="ran out of memory"):
        starved.result()
    assert waiting.result().queue > 0
    with pytest.raises(ResourceExhausted, match="ran out of memory"):
        scene.client.create_kv_cache("big", layers=1024, num_blocks=2**24, kv_heads=8, head_dim=256)

    with pytest.raises(MqaError, match="a bug") as crash:
        scene.cache.logits(**index_call(weights=np.full((1, 8), float(Order.CRASH))))
    (line,) = [line for line in server.events("call") if line["level"] == "error"]
    assert (line["status"], line["request_id"]) == ("INTERNAL", crash.value.request_id)
    assert "IndexError: a bug" in line["exception"]

    assert scene.is_intact()
    assert [cache.name for cache in scene.client.list_caches()] == ["index"]
    assert probe(server, "readyz")[0] == 200


@pytest.mark.parametrize(
    ("flag", "limit"), [("--max-queue=3", "max_queue,"), ("--max-queue-bytes=5500", "queue_bytes")]
)
def test_overload_is_refused_and_passes(scene, flag, limit):
    server = scene.start(flag)
    scene.order(Order.WAIT)
    flood = [scene.pool.submit(scene.cache.write, **WRITE) for _ in range(60)]
    wait_until(lambda: sum(call.done() for call in flood) == 57)
    assert (metric(server, "mqa_queue_depth"), probe(server, "readyz")[0]) == (3, 200)
    scene.gate.touch()
    refusals = [error for call in flood if (error := call.exception())]
    assert len(refusals) == 57
    assert all(isinstance(error, ResourceExhausted) and limit in str(error) for error in refusals)
    assert scene.is_intact()


def test_calls_that_find_no_thread_are_refused_too(scene):
    """A call that never sends its message holds a thread, and this server has ten."""
    server = scene.start("--max-queue=1", "--max-streams=1")

    async def flood():
        async with grpc.aio.insecure_channel(server.address) as channel:
            silent = [channel.stream_unary(f"/{SERVICE}/Write")(timeout=60) for _ in range(30)]
            first_ten = zip(
                range(10), asyncio.as_completed([c.code() for c in silent]), strict=False
            )
            return {await code for _, code in first_ten}

    assert asyncio.run(flood()) == {grpc.StatusCode.RESOURCE_EXHAUSTED}
    wait_until(lambda: not scene.pool.submit(scene.is_intact).exception())


def test_after_a_kill_and_a_restart_clients_reconnect_and_old_handles_say_so(scene):
    first = scene.start()
    address, batch = first.address, {"block_tables": [[0, 1]], "context_lens": [3]}
    layer = index_call(block_tables=None, context_lens=None)

    async def through_a_restart():
        with Client(address) as plain, Client(address, lane=True) as lane:
            async with AsyncClient(address) as awaited:
                caches = [plain.index_cache("index"), lane.index_cache("index")]
                old = await awaited.index_cache("index")
                with caches[0].step(**batch) as step, old.step(**batch) as awaited_step:
                    calls = [lambda c=c: c.logits(**index_call()) for c in caches]
                    calls.append(lambda: step.logits(**layer))
                    assert all(call().logits.tolist() == [[1, 2, 4]] for call in calls)
                    await awaited_step.logits(**layer)

                    cut_off = scene.order(Order.WAIT)
                    first.kill()
                    assert isinstance(cut_off.exception(), Unavailable)
                    with pytest.raises(Unavailable):
                        plain.info()
                    assert scene.launch(f"--port={address.split(':')[1]}").address == address
                    assert plain.list_caches() == []
                    plain.create_index_cache("index", layers=1, num_blocks=2)

                    for call in calls:
                        with pytest.raises(StaleHandle, match="server restarted"):
                            call()
                    with pytest.raises(StaleHandle, match="server restarted"):
                        await awaited_step.logits(**layer)
                lane.index_cache("index").write(**WRITE)
                fresh = await awaited.index_cache("index")
                assert (await fresh.logits(**index_call())).logits.tolist() == [[1, 2, 4]]

    asyncio.run(through_a_restart())
