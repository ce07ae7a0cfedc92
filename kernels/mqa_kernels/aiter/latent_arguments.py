"""The peers' caches, scales and outputs for latent attention."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mqa_kernels.aiter.arguments import BYTE_DTYPES, as_fp8, by_block, check_output, scalar
from mqa_kernels.checks import FLOAT_DTYPES, check_choice, check_same_device, check_shape
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.floats import E4M3FN, E4M3FNUZ, FP8_BY_DTYPE
from mqa_kernels.formats.latent_layout import VALUE_DIM, LatentFormat, LatentLayout
from mqa_kernels.latent.cache import LatentCache
from mqa_kernels.latent.scoring import LatentScoring
from mqa_kernels.softmax.results import output_dtype

_FORMATS: dict[tuple[torch.dtype, int], LatentFormat] = {
    (torch.bfloat16, 576): "bfloat16",
    (torch.float16, 576): "float16",
    (torch.bfloat16, 512): "bfloat16_512",
    (torch.float16, 512): "float16_512",
    (E4M3FN.dtype, 576): "fp8_e4m3fn",
    (E4M3FNUZ.dtype, 576): "fp8_e4m3fnuz",
    (E4M3FN.dtype, 512): "fp8_512",
    (E4M3FNUZ.dtype, 512): "fp8_512_fnuz",
    (E4M3FN.dtype, 656): "fp8_656",
    (E4M3FN.dtype, 584): "fp8_584",
    (E4M3FNUZ.dtype, 584): "fp8_584_fnuz",
}
"""By a cache's dtype and last dimension."""


def wrap_latent_cache(name: str, cache: torch.Tensor, q: torch.Tensor) -> LatentCache:
    """Takes `[slots, width]`, or `[num_blocks, block_size, width]` with or without a head of 1.

    Plain bytes have the flavour of FP8 queries, or else the device's. Packed tokens are e4m3fn.
    """
    check_same_device(q.device, **{name: cache})
    if cache.ndim not in (2, 3):
        check_shape(name, cache.shape, ("num_blocks", "block_size", 1, "width"))
    dtype, width = cache.dtype, cache.shape[-1]
    if dtype in (torch.uint8, torch.int8):
        flavour = q.dtype if q.dtype in FP8_BY_DTYPE else None
        flavour = flavour if width in (512, 576) else E4M3FN.dtype
        dtype = as_fp8(name, cache.view(torch.uint8), flavour).dtype
    check_choice(f"the dtype of {name}", dtype, dict.fromkeys(x for x, _ in _FORMATS))
    widths = [own for kind, own in _FORMATS if kind == dtype]
    check_choice(f"the last dimension of {name}, which is {cache.dtype},", width, widths)
    block_size = cache.shape[1] if cache.ndim > 2 else 1
    layout = LatentLayout(format=_FORMATS[dtype, width], block_size=block_size)
    return LatentCache.from_blocks(layout, by_block(name, cache).view(torch.uint8))


def wrap_scaled_pool(pool: torch.Tensor, scales: torch.Tensor) -> LatentCache:
    """FP8 `[slots, 512]`, with a float32 scale for each 64 elements."""
    check_shape("unified_kv", pool.shape, ("slots", VALUE_DIM))
    check_choice("the dtype of unified_kv, with kv_scales,", pool.dtype, BYTE_DTYPES)
    check_shape("kv_scales", scales.shape, (len(pool), VALUE_DIM // 64))
    check_choice("the dtype of kv_scales", scales.dtype, [torch.float32])
    is_fnuz = as_fp8("unified_kv", pool).dtype == E4M3FNUZ.dtype
    layout = LatentLayout(format="fp8_544_fnuz" if is_fnuz else "fp8_544", block_size=1)
    parts = by_block("unified_kv", pool), by_block("kv_scales", scales)
    return LatentCache(layout, *(part.view(torch.uint8) for part in parts))


def latent_scoring(
    q: torch.Tensor,
    cache: LatentCache,
    softmax_scale: float | None,
    sinks: torch.Tensor | None = None,
    **descales: torch.Tensor | None,
) -> LatentScoring:
    """`descales` are none, or those of the queries and the keys, under the peer's names.

    Each applies only to FP8 without scales of its own: engines pass a layer's for 16 bits too.
    """
    applies = q.dtype in FP8_BY_DTYPE, cache.layout.takes_descale
    q_descale, kv_descale = [
        scalar(name, descale if own else None)
        for (name, descale), own in zip(descales.items(), applies, strict=False)
    ] or (1.0, 1.0)
    return LatentScoring(
        softmax_scale=cache.layout.head_dim**-0.5 if softmax_scale is None else softmax_scale,
        sinks=sinks,
        q_descale=q_descale,
        kv_descale=kv_descale,
    )


def check_paired(**arguments: object) -> None:
    """All are None, or none is."""
    given = [name for name, value in arguments.items() if value is not None]
    missing = [name for name, value in arguments.items() if value is None]
    if given and missing:
        raise InvalidArgument(f"{missing[0]} is None; it must be given with {given[0]}")


def new_results(q: torch.Tensor, out: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, unless it is given, and the log-sum-exp. The operator checks the shape of `q`."""
    if out is None:
        out = q.new_empty((*q.shape[:-1], VALUE_DIM), dtype=output_dtype(q))
    return out, q.new_empty(q.shape[:-1], dtype=torch.float32)


@contextmanager
def filling(name: str, out: torch.Tensor, q: torch.Tensor) -> Iterator[torch.Tensor]:
    """Gives what the kernels write, `[rows, heads, 512]`. An output with gaps goes by a copy."""
    check_output(name, out, (*q.shape[:-1], VALUE_DIM), FLOAT_DTYPES, q.device)
    target = out if out.is_contiguous() else out.new_empty(out.shape)
    yield target.flatten(0, -3)
    if target is not out:
        out.copy_(target)
