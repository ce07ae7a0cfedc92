"""Launch settings of the latent attention kernels, by architecture."""

from dataclasses import dataclass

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
    programs_per_unit: int = 1
    overhead_tiles: int = 2
    backend: Backend = "triton"
    """Whose body runs."""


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
        options = (("maxnreg", 168),)
        only = LatentTile(queries=64, tile=64, backend=backend, compiler_options=options)
        return LatentSettings(only, only)
    if backend == "gluon":
        narrow = LatentTile(queries=16, tile=32, backend=backend)
        return LatentSettings(narrow, LatentTile(queries=64, tile=32, backend=backend))
    if device.is_amd:
        options = (("matrix_instr_nonkdim", 16),) if device.lanes == 64 else ()
        narrow = LatentTile(queries=16, tile=32, compiler_options=options)
        return LatentSettings(narrow, LatentTile(queries=32, tile=32, compiler_options=options))
    narrow = LatentTile(queries=16, tile=64, num_stages=3)
    return LatentSettings(narrow, LatentTile(queries=64, tile=32, num_warps=8, num_stages=2))
