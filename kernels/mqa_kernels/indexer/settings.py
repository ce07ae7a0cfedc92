"""Launch settings of the indexer's kernels, by architecture."""

from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from mqa_kernels.device import Backend, Device
from mqa_kernels.formats.index_layout import IndexLayout
from mqa_kernels.indexer.top_k_settings import TopKSettings, top_k_settings
from mqa_kernels.launch import LaunchSettings

Path: TypeAlias = Literal["fp8", "fp8_half", "fp4", "fp4_float"]
"""How keys and queries are multiplied: see `device_code.operands`."""


@dataclass(frozen=True, kw_only=True)
class LogitsSettings(LaunchSettings):
    tile: int = 64
    """Keys scored in one loop step."""
    product_heads: int = 0
    """Query heads, over all rows, that fit one matrix product. It holds one row at the least."""
    products: int = 1
    """Products, 1 or 2, that share a tile of keys."""
    programs_per_unit: int = 2
    overhead_tiles: int = 4
    body: Backend = "triton"
    heads_per_warp: int = 128
    """In Gluon, where a warp keeps its queries in registers."""
    overlaps: bool = False
    """In `gluon_hopper`: whether a product runs while the one before it is summed."""

    def rows_per_product(self, heads: int) -> int:
        return next((rows for rows in (4, 2) if rows * heads <= self.product_heads), 1)

    def max_rows(self, heads: int) -> int:
        """How many rows can share a tile of keys: 1, 2 or 4."""
        return min(4, self.rows_per_product(heads) * (self.products if heads <= 64 else 1))

    def uncapped(self) -> "LogitsSettings":
        """For a call that they were not chosen for: fewer programs may fit, but none spills."""
        options = dict(self.compiler_options)
        options.pop("waves_per_eu", None)
        if "maxnreg" in options:
            options["maxnreg"] = 255
        return replace(
            self,
            body="triton" if self.body == "gluon_hopper" else self.body,
            compiler_options=tuple(options.items()),
        )


@dataclass(frozen=True)
class IndexerSettings:
    narrow: LogitsSettings
    """For rows that come alone or in pairs, which wait for memory."""
    wide: LogitsSettings
    """For longer runs of rows on the same keys, which wait for arithmetic."""
    top_k: TopKSettings = field(default_factory=lambda: TopKSettings(num_warps=16))


def indexer_settings(
    device: Device, layout: IndexLayout | None = None, backend: Backend = "triton", heads: int = 64
) -> IndexerSettings:
    settings = _triton(device, layout)
    if backend == "gluon_hopper" and layout is not None and heads in range(17, 65):
        narrow, wide = _hopper(layout, heads)
        return replace(settings, narrow=narrow, wide=wide)
    if backend == "gluon":
        logits = _gluon(device, layout, heads)
        return replace(settings, narrow=logits, wide=logits)
    return settings


def _hopper(layout: IndexLayout, heads: int) -> tuple[LogitsSettings, LogitsSettings]:
    """Narrow and wide. The registers that a loop needs decide how many programs fit."""

    def fitting(programs: int, *, products: int, overlaps: bool = False) -> LogitsSettings:
        return LogitsSettings(
            body="gluon_hopper",
            num_stages=4,
            product_heads=128,
            products=products,
            overlaps=overlaps,
            programs_per_unit=programs,
            compiler_options=(("maxnreg", {2: 255, 3: 168, 4: 128}[programs]),),
        )

    if heads <= 32:
        return (fitting(4, products=1, overlaps=not layout.fp4),) * 2
    wide = fitting(3, products=2) if layout.fp4 else fitting(2, products=2, overlaps=True)
    return fitting(4, products=1), wide


def _gluon(device: Device, layout: IndexLayout | None, heads: int) -> LogitsSettings:
    """Each row's queries stay in registers, which decides how many rows can share their keys."""
    decoded = layout is not None and not layout.fp4 and layout.element != device.native_fp8
    if not device.is_amd:
        warps = 8 if heads in range(65, 129) else 4
        return LogitsSettings(
            body="gluon",
            heads_per_warp=32,
            num_warps=warps,
            programs_per_unit=8 // warps,
            compiler_options=(("maxnreg", 255),),
        )
    return LogitsSettings(
        body="gluon",
        num_warps=2 if device.lanes == 64 else 4,
        products=1 if decoded else 2,
        programs_per_unit=4 if device.lanes == 64 else 2,
        compiler_options=(("waves_per_eu", 2),),
    )


def _triton(device: Device, layout: IndexLayout | None) -> IndexerSettings:
    if device.arch == "sm_90":
        narrow = LogitsSettings(num_stages=5, products=2, programs_per_unit=4)
        wide = replace(
            narrow, product_heads=128, programs_per_unit=3, compiler_options=(("maxnreg", 168),)
        )
        # Keys that must be decoded leave too few registers for a wider product.
        decoded = layout is not None and layout.element != device.native_fp8
        return IndexerSettings(narrow, narrow if decoded else wide, top_k_settings(device))
    # One row to a product: its shape, and so a row's rounding, is the same in any group.
    logits = LogitsSettings(num_stages=2, products=2)
    if device.arch in ("gfx942", "gfx950"):
        logits = replace(logits, compiler_options=(("matrix_instr_nonkdim", 16),))
    return IndexerSettings(logits, logits, top_k_settings(device))
