from collections import Counter

import pytest

from mqa_client import Client
from mqa_server.transport import calls
from tests.service.binding import LINKS
from tests.service.emulated_graphs import server_with_graphs
from tests.service.support import metric


@pytest.fixture(scope="session")
def serve(serve):
    """A GPU server takes Triton unless told otherwise: choosing compiles every back end."""

    def start(device="cpu", **settings):
        return serve(device, **{"backend": "auto" if device == "cpu" else "triton"} | settings)

    return start


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def lane_server(request, serve, tmp_path_factory):
    with serve(request.param, lane_dir=tmp_path_factory.mktemp("l"), lane_port=0) as server:
        yield server


@pytest.fixture(
    scope="module",
    params=[
        "cpu",
        pytest.param("emulated graphs", marks=pytest.mark.interpreter),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def graph_server(request, serve, tmp_path_factory):
    """With lanes. Its graphs must pass every check."""
    lanes = {"lane_dir": tmp_path_factory.mktemp("l"), "lane_port": 0}
    is_emulated = request.param == "emulated graphs"
    with server_with_graphs(serve, **lanes) if is_emulated else serve(request.param, **lanes) as x:
        yield x
        assert metric(x, "mqa_graph_check_failures_total") == 0


@pytest.fixture(params=LINKS, ids=lambda lane: f"lane={lane}")
def lane(request):
    return request.param


@pytest.fixture
def linked(server, client, lane):
    with Client(server.address, lane=lane) as linked:
        yield linked


@pytest.fixture
def messages(monkeypatch):
    """Counts the calls that the server decodes from a message."""
    counts, decode = Counter(), calls.decode_call

    def counting(operation, *arguments):
        counts[operation.__name__] += 1
        return decode(operation, *arguments)

    monkeypatch.setattr(calls, "decode_call", counting)
    return counts
