import pytest
import torch

from mqa_kernels import InvalidArgument
from tests.conftest import EMULATED

UNTOUCHED = 7.0

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
INTERPRETER = pytest.param("interpreter", marks=pytest.mark.interpreter)
everywhere = pytest.mark.parametrize("device", ["cpu", INTERPRETER, GPU], indirect=True)
"""For a test that is small enough for Triton's interpreter too."""
in_kernels = pytest.mark.parametrize("device", [INTERPRETER, GPU], indirect=True)
"""For a test of what the kernels do with values that the host has not checked."""
TAKES_MLA_PAGES = EMULATED != "gfx1250"
mla_pages = pytest.mark.skipif(not TAKES_MLA_PAGES, reason="MLA pages are refused on this chip")
"""For a test that gives `mla_decode_fwd` pages of more than one key."""


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def untouched(*shape, device="cpu", dtype=torch.float32):
    return torch.full(shape, UNTOUCHED, device=device).to(dtype)


def strided(tensor):
    """An equal tensor with a gap after every element."""
    raw = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return torch.stack([raw, torch.zeros_like(raw)], dim=-1)[..., 0].view(tensor.dtype)


def _bytes(tensor):
    return torch.atleast_1d(tensor).cpu().contiguous().view(torch.uint8)


def same_bytes(actual, expected):
    return torch.equal(_bytes(actual), _bytes(expected))


def assert_refused(function, arguments, message):
    """The call raises, and leaves every tensor as it was."""
    before = {name: x.clone() for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    with pytest.raises(InvalidArgument, match=message):
        function(**arguments)
    assert [name for name, x in before.items() if not same_bytes(arguments[name], x)] == []
