import pytest


@pytest.fixture(scope="session")
def serve(serve):
    """A GPU server takes Triton unless told otherwise: choosing compiles every back end."""

    def start(device="cpu", **settings):
        return serve(device, **{"backend": "auto" if device == "cpu" else "triton"} | settings)

    return start
