"""Which back ends can serve a cache."""

import warnings
from collections.abc import Callable
from typing import TypeAlias

from mqa_kernels.checks import check_choice
from mqa_kernels.device import Backend, Device
from mqa_kernels.formats.index_layout import IndexLayout
from mqa_kernels.formats.kv_layout import KVLayout, block_spans
from mqa_kernels.formats.latent_layout import LatentLayout

Layout: TypeAlias = IndexLayout | KVLayout | LatentLayout

_unbuildable: set[tuple[str, Backend]] = set()
"""By architecture, the default back ends that the installed Triton has failed to build."""


def backends_for(device: Device, layout: Layout) -> tuple[Backend, ...]:
    """Those of `device.backends` that have kernels for this layout, the default first."""
    offered = [name for name in device.backends if _serves(name, device, layout)]
    if isinstance(layout, LatentLayout) and layout.fp8 and device.arch in ("gfx942", "gfx950"):
        # Triton's body converts every key in each wave, which takes longer than loading it.
        offered.sort(key=lambda name: name != "gluon")
    return tuple(offered)


def choose_backend(device: Device, layout: Layout, requested: Backend | None) -> Backend:
    offered = backends_for(device, layout)
    if requested is None:
        return next(name for name in offered if (device.arch, name) not in _unbuildable)
    check_choice("backend for this kind of cache", device.backend(requested), offered)
    return requested


def default_builds(device: Device, backend: Backend, build: Callable[[], None]) -> bool:
    """Whether `build` imports and compiles. If not, `backend` stops being a default."""
    if (device.arch, backend) in _unbuildable:
        return False
    try:
        build()
    except Exception as error:  # Gluon's interface changes, and fails with errors of every type.
        _unbuildable.add((device.arch, backend))
        warnings.warn(
            f"the installed Triton cannot build {backend!r}, so 'triton' takes its place: "
            f"{type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def _serves(backend: Backend, device: Device, layout: Layout) -> bool:
    if isinstance(layout, LatentLayout):
        return True
    if backend == "gluon_hopper" and isinstance(layout, KVLayout):
        is_even = layout.head_dim == layout.value_dim
        return is_even and layout.head_dim in (64, 128) and not layout.token_scales
    if backend == "gluon_hopper":
        return (
            isinstance(layout, IndexLayout)
            and (layout.fp4 or layout.element == device.native_fp8)
            and layout.head_dim == 128
            and layout.block_size % 64 == 0
        )
    if backend == "gluon" and isinstance(layout, IndexLayout) and layout.fp4:
        # MI300X has no FP4 units. The H100 dequantises, so that the kernel can be checked on it.
        return device.arch != "gfx942"
    if backend == "gluon" and isinstance(layout, KVLayout):
        # Across blocks each lane needs an address of its own, and FP8's long tiles then spill.
        spills = device.lanes == 64 and layout.fp8 and layout.block_size % 64
        is_even = layout.head_dim == layout.value_dim and layout.head_dim.bit_count() == 1
        # Its buffer loads take offsets below 2 GiB.
        is_near = max(block_spans(layout)) * layout.dtype.itemsize < 2**31
        return is_even and is_near and not spills
    return True
