"""The self-check of a write of quantised tokens: it stores the bytes that PyTorch stores."""

import math
from dataclasses import dataclass

import torch

from mqa_kernels import Backend, Device
from mqa_kernels.conformance.compare import EXACT, Accuracy
from mqa_kernels.conformance.placement import apart
from mqa_kernels.conformance.results import Check
from mqa_kernels.conformance.samples import Rng
from mqa_kernels.conformance.variants import Variant
from mqa_kernels.conformance.writes import blocks_and_slots, expect_same_bytes
from mqa_kernels.quantized.parts import parts_for
from mqa_kernels.quantized.write import write_quantized


@dataclass(frozen=True, kw_only=True)
class QuantizedWriteVariant(Variant):
    """Each family's subclass gives its kind of cache."""

    label = "write"

    def __str__(self) -> str:
        return f"{super().__str__()}, already quantised"


def quantized_write_check(variant: QuantizedWriteVariant, device: Device) -> Check:
    rng, tensors = Rng(), {}
    blocks, slots = blocks_and_slots(variant, rng)
    for name, part in parts_for(variant.layout).items():
        noise = rng.below(256, len(slots), math.prod(part.shape) * part.dtype.itemsize)
        tensors[name] = noise.byte().view(part.dtype).view(len(slots), *part.shape)
    right = apart(variant.cache_kind.from_blocks(variant.layout, blocks), torch.device("cpu"))
    write_quantized(right, tensors, slots, backend="torch")

    def check(backend: Backend) -> Accuracy:
        written = variant.place(blocks, device)
        sent = {name: tensor.to(device.torch_device) for name, tensor in tensors.items()}
        write_quantized(written, sent, slots, backend=backend)
        expect_same_bytes(apart(written, torch.device("cpu")), right)
        return EXACT

    return check
