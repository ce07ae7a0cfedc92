"""Real compiles under a Triton that lacks part of Gluon. Each scenario needs its own process."""

import importlib
import sys
import warnings

import pytest
import torch
import triton
from triton.compiler.errors import CompilationError

import mqa_kernels as mqa
from mqa_kernels import aiter
from mqa_kernels.conformance.results import run_check
from mqa_kernels.indexer import triton_backend
from tests.compile.calls import Attend, Logits
from tests.compile.chips import GFX942, GFX1250, SM_90
from tests.compile.driver import compiling_for
from tests.compile.latent import Sparse

CPU = mqa.Device.of("cpu")
GLUON = "triton.experimental.gluon.language"


def remove(module):
    package, _, name = module.rpartition(".")
    delattr(importlib.import_module(package), name)
    sys.modules[module] = None


def gluon_launches(launched):
    assert launched
    return [binary for binary in launched if type(binary.src).__name__ == "GluonASTSource"]


def other_architectures_are_missing():
    for module in ("amd.gfx1250", "amd.cdna4", "nvidia.ampere"):
        remove(f"{GLUON}.{module}")
    with compiling_for(GFX942) as launched:
        Logits("fp8", backend="gluon")()
    assert gluon_launches(launched)
    with compiling_for(GFX1250) as launched:
        result = run_check(lambda backend: Logits("fp8", backend=backend)(), "gluon", CPU)
        Logits("fp8", backend=None)()
    assert "gfx1250" in result.failure
    assert not gluon_launches(launched)


def hopper_is_whole():
    with compiling_for(SM_90) as launched:
        Logits("fp8", backend=None)()
    assert len({binary.hash for binary in gluon_launches(launched)}) == 2


def hopper_does_not_import():
    remove(f"{GLUON}.nvidia.hopper")
    q = torch.zeros(8, 64, 128).to(torch.float8_e4m3fn)
    starts, ends = torch.zeros(8, dtype=torch.int32), torch.full((8,), 64, dtype=torch.int32)
    cache = torch.zeros(1, 64, 1, 132, dtype=torch.uint8)

    def by_aiters_name():
        weights, logits = torch.ones(8, 64), torch.empty(8, 64)
        aiter.deepgemm_fp8_paged_mqa_logits(
            q[:, None], cache, weights, logits, ends, starts[:, None], 64, KVBlockSize=64
        )

    triton_stands_in(by_aiters_name, ImportError)


def hopper_does_not_compile():
    hopper = importlib.import_module(f"{GLUON}.nvidia.hopper")
    hopper.warpgroup_mma = hopper.warpgroup_mma_wait  # As if its arguments had changed.
    triton.knobs.compilation.always_compile = True  # The cache on disk would hide the change.
    triton_backend.top_k = lambda *_: None  # It has no Gluon, and is slow to compile.

    def select():
        cache = mqa.IndexCache.zeros(mqa.IndexLayout(), 1)
        plan = mqa.plan_select(cache, mqa.Rows.prefill([[0]], [64], [0, 8]), heads=64, k=4)
        assert (plan.backend, plan.spec.batch.shape.is_prefill) == ("gluon_hopper", True)
        q = torch.zeros(8, 64, 128).to(torch.float8_e4m3fn)
        for _layer in range(2):
            mqa.select(q, torch.ones(8, 64), cache, plan, q_scales=torch.ones(8, 64))

    triton_stands_in(select, CompilationError)


def latent_hopper_does_not_import():
    remove(f"{GLUON}.nvidia.hopper")
    triton_stands_in(Sparse("bfloat16", 64, slots=True, backend=None), ImportError, "sparse_kernel")


def attention_hopper_does_not_import():
    remove(f"{GLUON}.nvidia.hopper")
    triton_stands_in(Attend(64, backend=None), ImportError, "unified_kernel")


def triton_stands_in(call, error, kernel="logits_kernel"):
    with compiling_for(SM_90) as launched:
        with warnings.catch_warnings(record=True, action="always") as caught:
            call()
        [warning] = [str(each.message) for each in caught if each.category is RuntimeWarning]
        assert "cannot build 'gluon_hopper'" in warning
        assert not gluon_launches(launched)
        stand_ins = [binary for binary in launched if binary.name == kernel]
        assert len(stand_ins) >= (1 if kernel == "sparse_kernel" else 2)
        assert all(binary.metadata.shared <= SM_90.shared_limit for binary in stand_ins)
        cache = Logits("fp8").cache()
        assert mqa.plan_logits(cache, mqa.Rows.decode([[0]], [1]), heads=64).backend == "triton"
        # Asked for by name, as the server's checks and the self-test do, it must fail.
        with pytest.raises(error):
            Logits("fp8", backend="gluon_hopper")()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
