from collections import Counter

import pytest

from mqa_client import Client
from mqa_server.transport import calls
from tests.service.binding import LINKS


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
