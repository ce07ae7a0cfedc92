"""A lane, as a client that misbehaves or dies uses it."""

import os
import socket
import tempfile
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest

from mqa_client import Client, InvalidArgument, ResourceExhausted
from mqa_client.transport.lanes import enter_lane
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.service_pb2_grpc import MqaServiceStub
from mqa_client.wire.steps import STEPS_PER_STREAM, frame, frame_size, receive
from mqa_client.wire.tensors import encode_tensor
from tests.service.support import busy_device, index_call, metric, wait_until


@pytest.fixture
def setup(serve):
    with tempfile.TemporaryDirectory() as folder:
        with serve(lane_dir=folder, lane_bytes=4096) as server, Client(server.address) as client:
            yield server, client.create_index_cache("index", layers=1, num_blocks=2)
        assert not list(Path(folder).iterdir())


def offer_of(server):
    with grpc.insecure_channel(server.address) as channel:
        return MqaServiceStub(channel).OpenLane(pb.OpenLaneRequest())


@contextmanager
def lane_to(server):
    with socket.socket(socket.AF_UNIX) as peer, enter_lane(peer, offer_of(server)) as memory:
        yield peer, memory


def appending(cache, offset=0, size=512):
    """A call that appends the key at this place in the lane's memory, and scores it."""
    keys = pb.Tensor(
        dtype=pb.DTYPE_FLOAT32, shape=[1, 128], region=pb.Region(offset=offset, size=size)
    )
    call = index_call(lens=[1])
    logits = pb.LogitsRequest(
        cache=pb.CacheSource(resident=cache._layer(0)),
        queries={name: encode_tensor(name, call[name]) for name in ("q", "weights")},
        batch={name: encode_tensor(name, call[name]) for name in ("block_tables", "context_lens")},
        append=pb.NewTokens(keys=keys, slots=encode_tensor("slots", [0])),
    )
    return pb.RunStepsRequest(logits=logits)


def exchange(peer, data):
    peer.sendall(frame(data))
    return pb.RunStepsResponse.FromString(receive(peer, frame_size(peer)))


def lane_mappings():
    return sum(
        "mqa-lane" in mapping.path for mapping in psutil.Process().memory_maps(grouped=False)
    )


def test_lanes_are_off_by_default(serve):
    with serve() as server, Client(server.address, lane=True) as client:
        assert client.info().limits.lane_bytes == 0
        with pytest.raises(InvalidArgument, match="--lane-dir"):
            client.create_index_cache("index", layers=1, num_blocks=2).logits(**index_call())


def test_regions_are_checked_and_a_refusal_leaves_the_lane_usable(setup):
    server, cache = setup
    with lane_to(server) as (peer, memory):
        for request, message in [
            (
                appending(cache, 4090, 8),
                "keys.region is 8 bytes at 4090; the lane's memory or the attachment has 4096",
            ),
            (appending(cache, 2**64 - 32, 64), "keys.region is 64 bytes at 18446744073709551584"),
            (appending(cache, 0, 511), "keys.data has 511 bytes"),
            (pb.RunStepsRequest(), "call is missing"),
            (pb.RunStepsRequest(step=3), "no step has been opened there"),
            (pb.RunStepsRequest(step=16, open={}), "step is 16"),
        ]:
            assert message in exchange(peer, request.SerializeToString()).failure.message
        assert exchange(peer, b"\xff\xff").failure.code == grpc.StatusCode.INVALID_ARGUMENT.value[0]

        memory[101:105] = np.float32(6).tobytes()
        region = exchange(peer, appending(cache, 101).SerializeToString()).logits.logits.region
        assert np.frombuffer(memory[region.offset : region.offset + region.size], np.float32) == [6]


def test_indices_cannot_lie_in_shared_memory_where_they_could_change_once_checked(setup):
    server, cache = setup
    request = appending(cache)
    request.logits.batch.block_tables.data = b""
    request.logits.batch.block_tables.region.size = 16
    with lane_to(server) as (peer, _):
        assert (
            "block_tables.data has 0 bytes"
            in exchange(peer, request.SerializeToString()).failure.message
        )


def test_a_region_is_refused_over_grpc(setup):
    server, cache = setup
    with grpc.insecure_channel(server.address) as channel:
        assert (
            "only for calls on a lane"
            in MqaServiceStub(channel).Logits.future(appending(cache).logits).details()
        )


def test_a_token_is_needed_and_works_once(setup):
    offer = offer_of(setup[0])
    with socket.socket(socket.AF_UNIX) as peer:
        enter_lane(peer, offer).close()
    for token in (offer.token, bytes(32)):
        with socket.socket(socket.AF_UNIX) as peer, pytest.raises(ConnectionRefusedError):
            enter_lane(peer, pb.OpenLaneResponse(socket=offer.socket, token=token, size=offer.size))


def test_the_memory_cannot_be_shrunk_under_the_server(setup):
    offer = offer_of(setup[0])
    with socket.socket(socket.AF_UNIX) as peer:
        peer.connect(offer.socket)
        peer.sendall(offer.token)
        with (
            os.fdopen(socket.recv_fds(peer, 1, 1)[1][0], "r+b") as file,
            pytest.raises(PermissionError),
        ):
            file.truncate(0)


def test_an_oversized_request_is_refused_by_name_and_the_lane_goes_on(serve):
    with tempfile.TemporaryDirectory() as folder:
        server = serve(lane_dir=folder, lane_bytes=4096, max_request_bytes=10_000)
        with server, Client(server.address, lane=True) as client:
            cache = client.create_index_cache("index", layers=1, num_blocks=2)
            with pytest.raises(ResourceExhausted, match="max_request_bytes, is 10000"):
                cache.logits(**index_call(9, [3] * 9))
            assert cache.logits(**index_call()).logits.shape == (1, 3)


def test_a_client_that_leaves_in_mid_call_changes_and_leaks_nothing(setup, monkeypatch):
    server, cache = setup
    mappings = lane_mappings()
    with busy_device(monkeypatch, cache), lane_to(server) as (peer, memory):
        memory[:4] = np.float32(6).tobytes()
        peer.sendall(frame(appending(cache).SerializeToString()))
        wait_until(lambda: metric(server, "mqa_queue_depth") == 1)
    wait_until(lambda: metric(server, "mqa_streams") == 0 and lane_mappings() <= mappings)
    assert metric(server, "mqa_requests_total", status="CANCELLED") == 1
    assert not cache.export_blocks(layer=0, block_ids=[0]).any()


def test_a_step_whose_first_call_is_too_large_never_runs_on_an_older_batch(serve):
    layer = index_call(block_tables=None, context_lens=None)
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(lane_dir=folder, lane_bytes=4096, max_request_bytes=2**14) as server,
        Client(server.address, lane=True) as client,
    ):
        cache = client.create_index_cache("index", layers=1, num_blocks=2)
        for length in range(1, STEPS_PER_STREAM + 3):
            with cache.step(block_tables=[[0]], context_lens=[length]) as step:
                if length > STEPS_PER_STREAM:
                    with pytest.raises(ResourceExhausted, match="max_request_bytes"):
                        step.logits(**layer | {"q": np.zeros((8, 8, 128), np.float32)})
                assert step.logits(**layer).logits.shape == (1, length)


def test_a_message_that_cannot_be_read_ends_the_steps(setup):
    server, cache = setup
    request = appending(cache)
    request.step = 0
    request.open.batch.CopyFrom(request.logits.batch)
    request.open.slots.CopyFrom(request.logits.append.slots)
    request.logits.ClearField("batch"), request.logits.append.ClearField("slots")
    with lane_to(server) as (peer, _):
        assert exchange(peer, request.SerializeToString()).HasField("logits")
        assert exchange(peer, b"\xff").HasField("failure")
        request.ClearField("open")
        assert (
            "no step has been opened" in exchange(peer, request.SerializeToString()).failure.message
        )
