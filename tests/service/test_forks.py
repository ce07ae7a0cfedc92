"""A connection belongs to the process that opened it. The programs are in `forking.py`."""

import os
import subprocess
import sys
import tempfile
import threading

import numpy as np
import pytest

from mqa_client import Client
from mqa_kernels.indexer import torch_backend
from tests.service import forking
from tests.support import ROOT

WAYS = ["unary", "step", "lane", "lane step"]
every_way = pytest.mark.parametrize("way", [*WAYS, "tcp step"])


@pytest.fixture(scope="module")
def start(serve):
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(lane_dir=folder, lane_bytes=4096, lane_port=0) as server,
        Client(server.address) as client,
    ):
        cache = client.create_index_cache("forks", layers=1, num_blocks=1)
        cache.write(layer=0, keys=np.eye(forking.KEYS, 128), slots=range(forking.KEYS))
        cache.select(**forking.query(0), **forking.BATCH)

        def start(scenario, way, **environment):
            paths = os.pathsep.join(str(ROOT / folder) for folder in ("", "client", "kernels"))
            return subprocess.Popen(
                [sys.executable, forking.__file__, scenario, server.address, way],
                env=os.environ | environment | {"PYTHONPATH": paths},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )

        yield start


@every_way
def test_every_process_gets_its_own_answers(start, way):
    with start("idle", way) as program:
        assert program.wait() == 0


@pytest.mark.parametrize("way", WAYS)
def test_that_needs_no_fork_support_from_grpc(start, way):
    with start("idle", way, GRPC_ENABLE_FORK_SUPPORT="0") as program:
        assert program.wait() == 0


def test_no_child_of_many_hangs(start):
    with start("repeatedly", "step") as program:
        assert program.wait() == 0


@every_way
def test_a_fork_during_a_call_gives_the_child_an_error_and_the_parent_its_answer(
    start, way, monkeypatch
):
    entered, release, logits = threading.Event(), threading.Event(), torch_backend.logits
    monkeypatch.setattr(
        torch_backend, "logits", lambda *args: (entered.set(), release.wait(60), logits(*args))[2]
    )
    with start("busy", way) as program:
        try:
            assert entered.wait(60)
            print(file=program.stdin, flush=True)
            assert program.stdout.readline() == "forked\n"
        finally:
            release.set()
        assert program.wait() == 0


@pytest.mark.parametrize("way", ["step", "lane step", "tcp step"])
def test_a_submitted_call_stays_with_the_parent(start, way):
    with start("pending", way) as program:
        assert program.wait() == 0


@every_way
def test_an_open_async_client_stays_with_the_parent(start, way):
    with start("async_open", way) as program:
        assert program.wait() == 0


@pytest.mark.parametrize("way", WAYS)
def test_a_closed_async_client_does_not_hinder_the_child(start, way):
    with start("async_closed", way) as program:
        assert program.wait() == 0


def test_the_child_of_a_server_gets_an_error(start):
    with start("serving", "unary") as program:
        assert program.wait() == 0
