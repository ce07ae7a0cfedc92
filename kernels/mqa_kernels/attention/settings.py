"""Launch settings of the attention kernels, by architecture."""

from dataclasses import dataclass, replace

from mqa_kernels.device import Backend, Device
from mqa_kernels.formats.kv_layout import KVLayout
from mqa_kernels.launch import LaunchSettings


@dataclass(frozen=True, kw_only=True)
class TileSettings(LaunchSettings):
    queries: int
    """Query vectors in a program: its rows times the query heads of one KV head."""
    tile: int = 64
    """Keys in one loop step."""
    keys_on_m: bool = False
    """Compute the transposed products, which waste nothing on padding when queries are few."""
    programs_per_unit: int = 2
    overhead_tiles: int = 4
    gluon: bool = False
    hopper: bool = False
    """Hopper's prefill kernel, with a warpgroup for each 64 queries."""
    max_scores: int = 2**14
    """Queries times keys that the registers hold."""
    max_queries: int = 32
    """Of narrow settings: the registers hold no more, so the wide ones take over."""

    def holding(self, queries: int) -> "TileSettings":
        """With room for at least this many queries. In Gluon more queries take more warps."""
        factor = max(1, queries // self.queries)
        if not self.gluon:
            queries = self.queries * factor
            # Fewer than 32 shuffled FP8 keys would be loaded a byte at a time.
            tile = min(self.tile, max(32, self.max_scores // queries))
            return replace(self, queries=queries, tile=tile)
        return replace(
            self,
            queries=self.queries * factor,
            num_warps=self.num_warps * factor,
            programs_per_unit=self.programs_per_unit // factor,
        )

    def in_triton(self) -> "TileSettings":
        """For the plan of a Hopper kernel that does not build: the same tiles, and as many rows."""
        queries = 1 << (self.queries - 1).bit_length()
        return TileSettings(queries=queries, tile=self.tile, num_warps=8, num_stages=2)


@dataclass(frozen=True)
class AttentionSettings:
    narrow: TileSettings
    """For rows that come alone or nearly so, as in decode."""
    wide: TileSettings
    """For longer stretches of rows, as in prefill."""
    hopper: TileSettings | None = None
    """If set, it takes the longer stretches."""


def attention_settings(device: Device, layout: KVLayout, backend: Backend) -> AttentionSettings:
    # Kernels pad a head to a power of two.
    size = 1 << (max(layout.head_dim, layout.value_dim) - 1).bit_length()
    layout = replace(layout, head_dim=size, value_head_dim=None)
    settings = _amd(device, layout) if device.is_amd else _nvidia(device, layout)
    if backend == "gluon_hopper":
        return replace(settings, hopper=_hopper(layout))
    return replace(settings, narrow=_gluon(device, layout)) if backend == "gluon" else settings


def _hopper(layout: KVLayout) -> TileSettings:
    """Tuned on an H100. The consumers and the loader start with even shares of the registers."""
    consumers, stages, registers = (3, 4, 128) if layout.head_dim == 64 else (2, 3, 168)
    return TileSettings(
        hopper=True,
        queries=64 * consumers,
        tile=128,
        num_stages=stages,
        programs_per_unit=1,
        compiler_options=(("maxnreg", registers),),
    )


def _gluon(device: Device, layout: KVLayout) -> TileSettings:
    """A tile is as small as 16-byte loads allow, and one warp takes it whole if it can."""
    warps = max(1, layout.head_dim // (2 * device.lanes))
    # Large FP8 tiles need over half of a CDNA SIMD's registers, so each SIMD gets one wave.
    large = layout.fp8 and layout.head_dim >= (64 if layout.order == "plain" else 128)
    # On gfx942 so does a 16-bit tile of this size, if it spans plain blocks.
    tile = 4 * layout.pack
    spans_blocks = layout.order == "plain" and layout.block_size % tile > 0
    large = large or (device.arch == "gfx942" and layout.head_dim == 128 and spans_blocks)
    waves = 1 if large and device.lanes == 64 else 2
    programs = 4 * waves // warps
    return TileSettings(
        gluon=True,
        queries=16,
        tile=tile,
        num_warps=warps,
        programs_per_unit=programs,
        max_queries=16 * programs,
        compiler_options=(("waves_per_eu", waves),) if device.is_amd else (),
    )


def _nvidia(device: Device, layout: KVLayout) -> AttentionSettings:
    """Tuned on an H100. Decode is fastest with 4 KiB of keys to a warp and 8 warps to a unit."""
    vector_bytes = layout.head_dim * layout.dtype.itemsize
    tile = min(128 // layout.dtype.itemsize, 16384 // vector_bytes)
    warps = max(1, tile * vector_bytes // 4096)
    narrow = TileSettings(
        queries=8,
        keys_on_m=True,
        tile=tile,
        num_warps=warps,
        num_stages=3,
        programs_per_unit=8 // warps,
        max_scores=512 if layout.fp8 and layout.head_dim in (32, 256) else 1024,
        compiler_options=(("maxnreg", 255),),
    )
    small = layout.head_dim <= 64
    # Hopper multiplies straight from shared memory. Older cards need registers for the operands.
    roomy = small or (layout.head_dim == 128 and device.arch == "sm_90")
    wide = TileSettings(
        queries=128 if roomy else 64,
        tile=_wide_tile(layout),
        num_warps=4 if small else 8,
        num_stages=5 if small and device.arch == "sm_90" else 3,
        programs_per_unit=2 if small else 1,
        overhead_tiles=8,
        compiler_options=(("maxnreg", 255),),
    )
    if layout.head_dim == 32:
        # Under four warps there is no wgmma. With it, ptxas 12.8 loses the address of the values,
        # when they take the place of keys with another swizzle in shared memory.
        wide = replace(wide, queries=64, num_warps=2, programs_per_unit=4)
    return AttentionSettings(narrow, wide)


def _amd(device: Device, layout: KVLayout) -> AttentionSettings:
    """Chosen from the compiler's reports: native matrix instructions, no spills, LDS to spare."""
    options = (("matrix_instr_nonkdim", 16),) if device.arch in ("gfx942", "gfx950") else ()
    narrow = TileSettings(
        queries=16,
        keys_on_m=True,
        tile=64 if layout.head_dim <= 128 else 32,
        num_stages=2,
        compiler_options=options,
    )
    wide = replace(
        narrow,
        queries=64,
        keys_on_m=False,
        tile=_wide_tile(layout),
        programs_per_unit=2 if layout.head_dim <= 128 else 1,
        overhead_tiles=8,
    )
    if layout.fp8 and layout.head_dim == 32 and device.lanes == 64:
        # Four waves would each load the tile's 2 KiB 8 bytes at a time.
        narrow = replace(narrow, num_warps=2, programs_per_unit=4)
        wide = replace(wide, queries=32, num_warps=2, programs_per_unit=4)
    if layout.fp8 and layout.head_dim == 64 and device.lanes == 64:
        # With four waves, each would take longer over the softmax than its keys take to arrive.
        # On gfx950 so would two, if they prefetched: the tile would pass through LDS twice.
        stages = 1 if device.arch == "gfx950" else 2
        narrow = replace(narrow, num_warps=2, num_stages=stages, programs_per_unit=4)
    if layout.fp8 and layout.head_dim == 256 and device.arch == "gfx950":
        wide = replace(wide, keys_on_m=True, num_warps=8)  # Every other way spills.
    if device.arch == "gfx942" and layout.head_dim >= 128 and not layout.fp8:
        # With prefetching, one program would take over half of the LDS and so run alone.
        narrow = replace(narrow, num_stages=1, programs_per_unit=3)
    if device.arch == "gfx950" and (layout.fp8 or layout.order != "plain"):
        # Prefetched straight into LDS, these caches would be loaded 4 bytes at a time.
        wide = replace(wide, num_stages=1)
    return AttentionSettings(narrow, wide)


def _wide_tile(layout: KVLayout) -> int:
    """Large heads leave registers for fewer keys, and so does converting FP8."""
    return 64 if layout.head_dim <= (64 if layout.fp8 else 128) else 32
