"""Starting a kernel while the one before it ends: programmatic dependent launch, from Hopper on."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq


@triton.jit
def wait_for_inputs(IS_SHORT: tl.constexpr) -> None:
    """Must come before any access to memory. A short kernel lets the next one start at once."""
    if cuda_capability_geq(9):
        gdc_wait()
        if IS_SHORT:
            gdc_launch_dependents()
