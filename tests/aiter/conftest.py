import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def fp8_tolerance(device):
    # Hopper's FP8 units accumulate with about 13 bits.
    return 1e-5 if device == "cpu" else 1e-3
