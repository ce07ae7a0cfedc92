"""The decode kernels that docs/amd.md calls bound by memory stay so."""

import pytest

from mqa_kernels.device import triton_version
from tests.compile.loops import Turn, matrix_loops
from tests.compile.roofline import BYTES_PER_CYCLE, DECODES, hot_loop

_LOOP = """
.LBB0_1:                                ; =>This Inner Loop Header: Depth=1
	buffer_load_dwordx4 v[0:3], v4, s[0:3], 0 offen
	s_cbranch_execz .LBB0_3
; %bb.2:                                ;   in Loop: Header=BB0_1 Depth=1
	global_load_ubyte v5, v[6:7], off
.LBB0_3:                                ;   in Loop: Header=BB0_1 Depth=1
	s_cbranch_scc0 .LBB0_5
; %bb.4:                                ;   in Loop: Header=BB0_1 Depth=1
	v_cndmask_b32_e32 v0, 0, v0, vcc
.LBB0_5:                                ;   in Loop: Header=BB0_1 Depth=1
	v_mfma_f32_16x16x16_bf16 v[8:11], v[0:1], v[2:3], v[8:11]
	v_exp_f32_e32 v12, v8
	v_add_f32_e32 v13, v13, v12
	s_cbranch_scc1 .LBB0_1
; %bb.6:
	v_mfma_f32_16x16x16_bf16 v[8:11], v[0:1], v[2:3], v[8:11]
	s_endpgm
"""


@pytest.mark.sample
def test_a_turn_has_the_masked_loads_and_not_the_work_for_edges():
    expected = Turn(loaded=64 * 17, matrix=1, other=7, matrix_cycles=16, vector_cycles=20)
    assert matrix_loops(_LOOP) == [expected]


def _waits_for_memory(arch, backend, name):
    if backend == "triton":
        return "BF16" in name or name == "Attention, FP8, head 64"
    in_software = {"gfx942": ("FP4", "bytes"), "gfx950": ("fnuz",)}[arch]
    return not name.endswith(in_software)


@pytest.mark.parametrize(
    ("arch", "backend", "name"),
    [
        (arch, backend, name)
        for arch in BYTES_PER_CYCLE
        for backend in ("gluon", "triton")
        for name in DECODES
        if _waits_for_memory(arch, backend, name)
    ],
)
def test_arithmetic_takes_less_time_than_the_keys_take_to_arrive(arch, backend, name, request):
    if arch == "gfx942" and name.endswith("fnuz") and triton_version() < (3, 9):
        request.applymarker(pytest.mark.xfail(reason="its load is 102%", strict=True))
    assert hot_loop(arch, backend, DECODES[name]).load < 1
