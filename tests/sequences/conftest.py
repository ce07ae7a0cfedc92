import pytest


@pytest.fixture(scope="package")
def server(serve, tmp_path_factory):
    """On the CPU only, because the block manager does the same for any device."""
    with serve(lane_dir=tmp_path_factory.mktemp("l"), lane_port=0) as server:
        yield server
