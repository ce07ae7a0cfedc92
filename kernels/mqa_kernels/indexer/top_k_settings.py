"""Launch settings of the top-k kernel, by architecture."""

from dataclasses import dataclass

from mqa_kernels.device import Device
from mqa_kernels.launch import LaunchSettings


@dataclass(frozen=True, kw_only=True)
class TopKSettings(LaunchSettings):
    block: int = 4096
    """Scores in one step of a search."""
    lanes: int = 32
    """Threads in a warp."""
    round_cost: int = 40_000
    """A second round takes as long as this many more scores in the first."""
    radix: LaunchSettings | None = None
    """For radix select, where the GPU can run it."""


def top_k_settings(device: Device) -> TopKSettings:
    radix = LaunchSettings(num_warps=16, compiler_options=(("maxnreg", 64),))  # Two to a unit.
    return TopKSettings(
        num_warps=512 // device.lanes,
        lanes=device.lanes,
        radix=radix if device.arch == "sm_90" else None,
    )
