"""The check of a write variant: the bytes that PyTorch stores on the host, and no others."""

from collections.abc import Sequence

import torch

from mqa_kernels.attention.cache import KVCache
from mqa_kernels.attention.write import write_kv
from mqa_kernels.conformance.compare import EXACT, Accuracy, expect_equal, expect_within
from mqa_kernels.conformance.samples import (
    Dice,
    apart,
    is_interpreted,
    parts_of,
    place,
    poisoned_blocks,
)
from mqa_kernels.conformance.variants import Layout, WriteVariant
from mqa_kernels.conformance.verdicts import Check
from mqa_kernels.device import Backend, Device
from mqa_kernels.formats.index_layout import IndexLayout, dequantize
from mqa_kernels.formats.kv_layout import KVLayout
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.indexer.write import write_index_keys

_TOKENS = 23
_SKIPPED = [0, 9]


def write_check(variant: WriteVariant, device: Device) -> Check:
    layout, dice, host = variant.layout, Dice(), Device.of("cpu")
    blocks = poisoned_blocks(layout, _TOKENS // layout.block_size + 2)
    slots = dice.permutation(len(blocks) * layout.block_size)[:_TOKENS]
    slots[_SKIPPED] = -1
    if isinstance(layout, IndexLayout):
        magnitudes = 10.0 ** (dice.below(5, _TOKENS, 1) - 2)
        drawn = [(dice.normal(_TOKENS, layout.head_dim) * magnitudes).to(variant.keys)]
    else:
        keys, values = dice.normal(2, _TOKENS, layout.kv_heads, layout.head_dim)
        drawn = [keys.to(variant.keys), values.to(variant.values)]

    def check(backend: Backend) -> Accuracy:
        tokens = drawn
        if is_interpreted(device, backend):  # It truncates to bfloat16, where every device rounds.
            tokens = [part.bfloat16().to(part.dtype) for part in drawn]
        right = place(layout, blocks, "apart", host)
        _write(variant, right, tokens, slots, "torch")
        written = place(layout, blocks, variant.placement, device)
        _write(variant, written, tokens, slots, backend)
        actual = apart(written, host.torch_device)
        for name, part in parts_of(actual).items():
            expected = getattr(right, name).view(torch.uint8)
            expect_equal(f"bytes of the {name}", part.view(torch.uint8), expected)

        # The torch back end was compared with itself, so the tokens must also read back.
        for stored, given in zip(_read(actual, slots[slots >= 0]), tokens, strict=True):
            kept = given[slots >= 0].double()
            errors = (stored - kept).abs() / kept.abs().amax(dim=-1, keepdim=True)
            expect_within("tokens read back", errors, _half_step(layout))
        return EXACT

    return check


def _descales(layout: KVLayout) -> tuple[float, float]:
    return (0.5, 2.0) if layout.fp8 else (1.0, 1.0)


def _write(
    variant: WriteVariant,
    cache: IndexCache | KVCache,
    tokens: Sequence[torch.Tensor],
    slots: torch.Tensor,
    backend: Backend,
) -> None:
    keys, *values = (part.to(cache.device.torch_device) for part in tokens)
    if isinstance(cache, IndexCache):
        write_index_keys(cache, keys, slots, key_scales=variant.key_scales, backend=backend)
    else:
        k, v = _descales(cache.layout)
        write_kv(cache, keys, values[0], slots, k_descale=k, v_descale=v, backend=backend)


def _read(cache: IndexCache | KVCache, slots: torch.Tensor) -> list[torch.Tensor]:
    if isinstance(cache, IndexCache):
        return [dequantize(cache.layout.element, *cache.gather(slots))]
    return [
        x * scale for x, scale in zip(cache.gather(slots), _descales(cache.layout), strict=True)
    ]


def _half_step(layout: Layout) -> float:
    """The most that rounding to the format costs, as a share of a vector's largest element."""
    if isinstance(layout, IndexLayout):
        return 0.5 ** (layout.element.mantissa_bits + 1)
    return (
        0.5 ** (layout.fp8.mantissa_bits + 1) if layout.fp8 else torch.finfo(layout.dtype).eps / 2
    )
