"""Every binary uses its chip well, and fits it. `make test-compile` runs these."""

import inspect
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import triton

import mqa_kernels
from tests.compile import binary as binaries
from tests.compile.calls import Logits
from tests.compile.cases import ARCHS, cases_for
from tests.compile.chips import CHIPS
from tests.compile.driver import compile_launch, compiling_for
from tests.compile.sample import sample

SM_90_STACK = {
    r"triton logits fp8\w*, up to 64 heads, 4 rows": 16,
    r"gluon_hopper logits fp4": 152,
    r"triton prefill 16-bit head 64,": 72,
    r"triton prefill fp8 head 64,": 184,
    r"triton prefill fp8 head 256,": 360,
    r"gluon_hopper prefill": 64,
    r"gluon_hopper prefill .*softcap_and_alibi": 232,  # With Triton 3.6, 56.
    r"decode fp8 .*(order=plain|block_size=16)": 296,
    r"gluon decode \S+ head 256,": 8,
    r"triton latent \w+, 16 queries": 40,
    r"triton latent \w+, 32 queries": 64,
    r"triton latent \w+, 64 queries": 224,
    r"gluon latent \w+, 16 queries": 48,
    r"gluon latent \w+, 32 queries": 160,
    r"gluon_hopper latent": 200,
    r"gluon_hopper latent dense, 64 queries .format=foreign": 280,  # Only with Triton 3.9.
}
"""The bytes that cases are known to spill on the H100."""


def faults(chip, launch, binary):
    known = SM_90_STACK if chip.arch == "sm_90" else {}
    allowed = max((n for case, n in known.items() if re.search(case, str(launch))), default=0)
    if binary.stack > allowed:
        yield f"spills {binary.stack} bytes"
    if binary.shared > chip.shared_limit:
        yield f"takes {binary.shared} bytes of shared memory; the chip has {chip.shared_limit}"
    if not launch.reads_cache:
        return
    native = chip.matrix[launch.operand]
    if not binary.matrix or not all(re.fullmatch(native, name) for name in binary.matrix):
        yield f"multiplies with {binary.matrix}, not {native}"
    if launch.backend == "gluon" and launch.operand == "fp4":
        # Its keys are loaded as words. A byte is a scale, whose load took its neighbour's line.
        binary = replace(binary, cache_loads=[n for n in binary.cache_loads if n > 1])
    if (binary.load_bytes or 0) < (wide := launch.load_bytes(chip)):
        yield f"loads the cache {binary.load_bytes} bytes at a time, not {wide}"
    wants_buffers = chip.device.is_amd and launch.backend == "gluon" and launch.tile_within_block
    if wants_buffers and binary.pointer_loads:
        yield f"has {binary.pointer_loads} loads of the cache that are not buffer loads"
    if binary.waterfalls:
        yield f"has {binary.waterfalls} buffer loads that loop over the lanes"


SAMPLE = sample(seed=triton.__version__)


def case(arch, name):
    marks = [pytest.mark.sample] if (arch, name) in SAMPLE else []
    return pytest.param(arch, name, marks=marks, id=f"{arch}-{name}")


@pytest.mark.sample
def test_the_sample_has_every_kernel_of_the_library():
    defined = {
        (path, name)
        for path in Path(mqa_kernels.__file__).parent.glob("*/device_code/*.py")
        for name in re.findall(r"^def (\w+_kernel)\(", path.read_text(), re.MULTILINE)
    }
    sampled = (cases_for(arch)[name].kernel.fn for arch, name in SAMPLE)
    assert {(Path(inspect.getfile(kernel)), kernel.__name__) for kernel in sampled} == defined


@pytest.mark.sample
def test_a_binary_cached_by_another_checkout_is_read_alike():
    chip = CHIPS["gfx942"]
    with compiling_for(chip) as launched:
        Logits("fp8")()
    [kernel] = [kernel for kernel in launched if "v_mfma" in kernel.asm["amdgcn"]]
    moved = re.sub(r'"[^"]*/mqa_kernels/', '"/moved/mqa_kernels/', kernel.asm["amdgcn"])
    assert "/moved/" in moved
    elsewhere = SimpleNamespace(asm={"amdgcn": moved}, metadata=kernel.metadata)
    assert binaries.inspect(elsewhere).load_bytes == 16


@pytest.mark.parametrize(
    ("arch", "name"), [case(arch, name) for arch in ARCHS for name in cases_for(arch)]
)
def test_a_binary_is_native_and_fits(arch, name):
    chip, launch = CHIPS[arch], cases_for(arch)[name]
    found = list(faults(chip, launch, compile_launch(chip, launch)))
    assert not found, "; ".join(found)
