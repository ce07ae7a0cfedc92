"""Launch settings of the latent attention kernels, by architecture.

Those of `gluon_hopper` were timed on an H100. The others were chosen from the compilers' reports:
native matrix instructions, few or no spills, and shared memory that fits.
"""

from dataclasses import dataclass, replace

from mqa_kernels.device import Backend, Device
from mqa_kernels.formats.latent_layout import LatentLayout
from mqa_kernels.launch import LaunchSettings


@dataclass(frozen=True, kw_only=True)
class LatentTile(LaunchSettings):
    queries: int
    """Query vectors in a program: some heads of one row, or all heads of some rows."""
    tile: int
    """Keys in one loop step."""
    strip: int = 128
    """The most elements of a key that the Triton body takes at once."""
    loader_warps: int = 0
    """In Hopper's bodies, the warps that only load keys. They come on top of `num_warps`."""
    programs_per_unit: int = 1
    overhead_tiles: int = 2
    backend: Backend = "triton"
    """Whose body runs."""

    def in_triton(self) -> "LatentTile":
        """Slower, but it runs the same work items."""
        return replace(self, backend="triton", num_warps=8, compiler_options=())


@dataclass(frozen=True)
class LatentSettings:
    narrow: LatentTile
    """For as many heads as it holds, in rows that come alone or nearly so."""
    wide: LatentTile
    """For more heads, and for longer stretches of rows."""

    def for_row(self, heads: int) -> LatentTile:
        return self.narrow if heads <= self.narrow.queries else self.wide


def latent_settings(device: Device, layout: LatentLayout, backend: Backend) -> LatentSettings:
    if backend == "gluon_hopper":
        # Its three warpgroups start with equal shares of the register file.
        options = (("maxnreg", 168),)
        wide = LatentTile(
            queries=64, tile=64, loader_warps=4, backend=backend, compiler_options=options
        )
        return LatentSettings(replace(wide, queries=16, loader_warps=8), wide)
    if backend == "gluon":
        return _gluon(device)
    return _amd(device) if device.is_amd else _nvidia(device, layout)


def _gluon(device: Device) -> LatentSettings:
    narrow = LatentTile(queries=16, tile=64, backend="gluon")
    if device.arch == "gfx942":  # 64 keys would take 72 KiB.
        narrow = replace(narrow, tile=32, overhead_tiles=4)
    elif device.lanes == 32:  # With half the lanes, a wave needs twice the registers for queries.
        narrow = replace(narrow, tile=32 if device.arch == "sm_90" else 64, num_warps=8)
    return LatentSettings(narrow, replace(narrow, queries=32 if device.lanes == 32 else 64))


def _nvidia(device: Device, layout: LatentLayout) -> LatentSettings:
    narrow = LatentTile(queries=16, tile=32, num_warps=8, num_stages=2, overhead_tiles=4)
    wide = replace(narrow, queries=32)
    if device.arch != "sm_90":  # Some have only 99 KiB of shared memory.
        return LatentSettings(narrow, wide)
    if layout.fp8:
        narrow = replace(narrow, num_stages=3)
        # Converting the other flavour by arithmetic leaves no registers for more queries.
        return LatentSettings(narrow, wide if layout.fp8 == device.native_fp8 else narrow)
    narrow = LatentTile(queries=16, tile=64, num_stages=3)
    return LatentSettings(narrow, replace(wide, queries=64))


def _amd(device: Device) -> LatentSettings:
    options = (("matrix_instr_nonkdim", 16),) if device.lanes == 64 else ()
    narrow = LatentTile(queries=16, tile=32, strip=64, overhead_tiles=4, compiler_options=options)
    return LatentSettings(narrow, replace(narrow, queries=32))
