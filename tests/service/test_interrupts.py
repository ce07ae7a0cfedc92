"""Ctrl-C can come at any moment of a call, and must not spoil the later ones."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import grpc
import numpy as np
import pytest

from mqa_client import Client
from mqa_client.transport.lanes import SharedLanes
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.service_pb2_grpc import MqaServiceStub

CALL = {"layer": 0, "q": np.ones((1, 8, 128)), "weights": np.ones((1, 8)), "timeout": 5}


def first_step(cache):
    with cache.step(block_tables=[[0]], context_lens=[3]) as step:
        return [step.logits(**CALL).logits.tolist() for _ in range(2)]


def finishes_before(moment, call):
    """Interrupts it once it has taken or released a lock so many times, in any library."""
    moments = count()

    def profile(frame, event, function):
        is_lock = event == "c_return" and "lock" in type(function.__self__).__name__.lower()
        if is_lock and frame.f_code.co_name == "__enter__" and next(moments) == moment:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        sys.setprofile(profile)
        try:
            return bool(call())
        finally:
            sys.setprofile(None)
    return False


def test_streams_still_work_after_an_interrupt_that_leaves_a_lock_held(serve):
    with serve(max_streams=8) as server, Client(server.address) as owner:
        expected = first_step(owner.create_index_cache("index", layers=1, num_blocks=1))
        for moment in count():
            cache = (client := Client(server.address)).index_cache("index")
            has_finished = finishes_before(moment, lambda: first_step(cache))  # noqa: B023
            # On another thread, so that a hang fails the test.
            assert ThreadPoolExecutor(1).submit(first_step, cache).result(10) == expected
            client.close()
            if has_finished:
                break
        assert moment > 0


def test_tickets_that_are_never_shown_keep_no_one_out(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("mqa_server.transport.lanes._MAX_OFFERS", 5)
    with (
        serve(lane_dir=tmp_path, max_streams=2) as server,
        grpc.insecure_channel(server.address) as channel,
        Client(server.address, lane=True) as client,
    ):
        offers = [MqaServiceStub(channel).OpenLane(pb.OpenLaneRequest()) for _ in range(6)]
        with pytest.raises(ConnectionRefusedError):
            SharedLanes().enter(offers[0])
        assert first_step(client.create_index_cache("index", layers=1, num_blocks=1))
