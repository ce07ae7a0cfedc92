from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("transformers") else ["*"]


@pytest.fixture
def client(client):
    yield client
    assert client.list_caches() == []
