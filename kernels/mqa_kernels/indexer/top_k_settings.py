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
    short: LaunchSettings | None = None
    """For segments of up to `short_length` scores, on which fewer warps waste less."""
    short_length: int = 20_000


def top_k_settings(device: Device) -> TopKSettings:
    if device.arch == "sm_90":
        short = LaunchSettings(num_warps=8, compiler_options=(("maxnreg", 128),))
        return TopKSettings(num_warps=16, compiler_options=(("maxnreg", 64),), short=short)
    return TopKSettings(num_warps=512 // device.lanes, lanes=device.lanes)
