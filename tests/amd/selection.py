"""A pytest plugin that chooses which tests run under emulation, and which are CI's sample."""

import os
import re
from pathlib import Path

import pytest

from mqa_kernels import InvalidArgument

_FP4_BACKENDS = "triton" if os.environ["EMULATE"] == "gfx942" else r"\w+"
_SAMPLE = [
    # Each family's two back ends, mostly in the formats whose code is AMD's alone.
    r"kernels/test_logits.py::test_golden\[\w+-fp8_paged_(fnuz|preshuffle_block64)\]",
    rf"kernels/test_fp4.py::test_golden\[{_FP4_BACKENDS}-fp4_decode\]",
    r"kernels/test_attention.py::test_unified_golden\[\w+-attn_shuffled_fp8_block128-3\]",
    r"kernels/test_attention.py::test_paged_golden\[\w+-paged_attn_bf16-shuffled-paged_decode\]",
    r"latent/attention/test_dense.py::test_golden_bfloat16\[gluon\]",
    r"latent/attention/test_sparse.py::test_golden_decode\[\w+-mla_sparse_decode_656\]",
    r"amd/test_selftest.py::.*\[triton: top-k: NaN becomes an index\]",
    r"amd/test_selftest.py::.*\[gluon: logits: cache offset wraps\]",
    r"amd/test_planted_faults.py::.*\[fn\w* is read as fn\w*\]",
]
_PLANS_FOR_AN_H100 = ("test_decodes_are_not_cut", "test_prefills_are_cut_near_the_budget")


def pytest_configure(config):
    """A default back end that fails to build must not pass on the one that stands in for it."""
    config.addinivalue_line("filterwarnings", "error:the installed Triton cannot build")


@pytest.hookimpl(tryfirst=True)  # Before `-m` looks at the marks.
def pytest_collection_modifyitems(config, items):
    """Keeps the tests that launch kernels on CPU tensors. The others would learn nothing new."""
    config.hook.pytest_deselected(items=[item for item in items if not _launches_kernels(item)])
    items[:] = filter(_launches_kernels, items)
    if config.option.markexpr == "sample":
        _mark_sample(items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Gluon serves every layout on the H100, for which the tests were written, but not on AMD.

    The sample and this folder's tests were chosen for AMD, so there a refusal is a failure.
    """
    try:
        return (yield)
    except InvalidArgument as error:
        may_skip = not _is_in_this_folder(item) and not item.get_closest_marker("sample")
        if may_skip and str(error).startswith("backend for this kind of cache is 'gluon'"):
            pytest.skip("this chip's Gluon back end does not serve the layout")
        raise


def _launches_kernels(item):
    if item.get_closest_marker("gpu") or item.originalname in _PLANS_FOR_AN_H100:
        return False
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    takes_a_device = "target" in parameters or parameters.get("device") == "interpreter"
    return takes_a_device or _is_in_this_folder(item)


def _is_in_this_folder(item):
    return Path(__file__).parent in item.path.parents


def _mark_sample(items):
    for pattern in _SAMPLE:
        matching = [item for item in items if re.search(pattern, item.nodeid)]
        if not matching:
            raise pytest.UsageError(f"the sample names a test that is not collected: {pattern}")
        for item in matching:
            item.add_marker("sample")
