"""Appending to a latent cache."""

import torch

from mqa_kernels.checks import FLOAT_DTYPES, IndexLike, Scalar, check_tensor, scalar_value
from mqa_kernels.device import Backend
from mqa_kernels.latent.cache import LatentCache, fields_of
from mqa_kernels.planning.slots import DeviceSlots, Slots, check_slots, slots_tensor


def write_latent(
    cache: LatentCache,
    keys: torch.Tensor,
    slots: Slots | DeviceSlots | IndexLike,
    *,
    kv_descale: Scalar = 1.0,
    backend: Backend | None = None,
) -> None:
    """Stores float `keys` `[tokens, head_dim]` at `slots` `[tokens]`."""
    layout, token, slots = cache.layout, cache.layout.token, slots_tensor(slots, cache)
    check_slots(slots, cache.num_slots, cache.device, "torch")
    check_tensor("keys", keys, (len(slots), layout.head_dim), FLOAT_DTYPES)
    keys, slots = keys[slots >= 0].float(), slots[slots >= 0].long()
    places, fields = (slots // layout.block_size, slots % layout.block_size), fields_of(cache)
    codes, rope = keys.tensor_split([token.codes], dim=1)
    fields.rope[places] = rope.bfloat16()
    if layout.fp8 and token.group:
        groups = codes.unflatten(1, (-1, token.group))
        exponents = (groups.abs().amax(2) / layout.fp8.largest).clamp(min=1e-4).log2().ceil()
        codes = (groups / exponents.exp2()[..., None]).flatten(1)
        scales = exponents + 127 if token.scale_dtype == torch.uint8 else exponents.exp2()
        fields.scales[..., : scales.shape[1]][places] = scales.to(token.scale_dtype)
    elif layout.fp8:
        codes = codes / scalar_value(kv_descale)
    fields.codes[places] = layout.fp8.encode(codes) if layout.fp8 else codes.to(token.dtype)
