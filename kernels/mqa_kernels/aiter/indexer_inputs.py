"""The indexer's norm, RoPE, quantisation and write, in one launch."""

import torch

from mqa_kernels.aiter.arguments import BYTE_DTYPES, as_fp8, check_output, leading, slots_for
from mqa_kernels.aiter.index_cache import is_pow2, wrap_index_cache
from mqa_kernels.aiter.latent_cache import first_rows, rotation_for
from mqa_kernels.checks import (
    FLOAT_DTYPES,
    check_choice,
    check_float,
    check_int,
    check_same_device,
    check_tensor,
)
from mqa_kernels.latent.compressor import IndexTarget
from mqa_kernels.latent.indexer_inputs import IndexerInputs
from mqa_kernels.latent.vectors import check_writable, dense
from mqa_kernels.latent.write_backends import checked_backend
from mqa_kernels.operators import operator

_HEAD_DIM = 128


@operator("q_out", "weights_out", "kv_cache")
def indexer_qk_rope_quant_and_cache(
    q: torch.Tensor,
    q_out: torch.Tensor,
    weights: torch.Tensor,
    weights_out: torch.Tensor,
    k: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    norm_weight: torch.Tensor,
    norm_bias: torch.Tensor,
    positions: torch.Tensor,
    cos_cache: torch.Tensor,
    sin_cache: torch.Tensor,
    epsilon: float,
    quant_block_size: int,
    scale_fmt: str | None,
    weights_scale: float,
    preshuffle: bool = False,
    is_neox: bool = True,
    *,
    compute_all_q_rope: bool = False,
) -> None:
    """Gives `k` `[tokens, 128]` a layer norm and RoPE, then `indexer_k_quant_and_cache`.

    `q` `[tokens, heads, 128]` gets RoPE too, on its first 64 elements, and is quantised into the
    FP8 `q_out`. The float32 `weights_out` is `weights` times each head's scale and `weights_scale`.
    A token with a negative slot leaves both alone, unless `compute_all_q_rope`.
    """
    device = kv_cache.device
    check_choice("quant_block_size", quant_block_size, [_HEAD_DIM])
    check_float("epsilon", epsilon, allow_zero=True)
    check_float("weights_scale", weights_scale, allow_zero=True)
    check_tensor("k", k, ("tokens", _HEAD_DIM), FLOAT_DTYPES)
    check_tensor("norm_weight", norm_weight, (_HEAD_DIM,), FLOAT_DTYPES)
    check_tensor("norm_bias", norm_bias, (_HEAD_DIM,), FLOAT_DTYPES)
    check_same_device(device, k=k, norm_weight=norm_weight, norm_bias=norm_bias)
    slots, k = slots_for(slot_mapping, k)
    q = first_rows("q", q, len(k), ("heads", _HEAD_DIM), device)
    heads = check_int("heads", q.shape[1], 1, 2**16)
    weights = first_rows("weights", weights, len(k), (heads,), device)
    q_out, weights_out = (
        leading("q_out", q_out, len(k)),
        leading("weights_out", weights_out, len(k)),
    )
    check_output("q_out", q_out, q.shape, BYTE_DTYPES, device)
    check_writable("q_out", q_out)
    check_output("weights_out", weights_out, weights.shape, [torch.float32], device)

    q_out = as_fp8("q_out", q_out)
    cache = wrap_index_cache(kv_cache, _HEAD_DIM, preshuffle, q_out.dtype)
    target = IndexTarget(cache, is_pow2(scale_fmt))
    rotation = rotation_for(len(k), positions, cos_cache, sin_cache, is_neox, device)
    inputs = IndexerInputs(
        dense(k), dense(norm_weight), dense(norm_bias), epsilon,
        dense(q), q_out, weights, weights_out, weights_scale, bool(compute_all_q_rope),
    )  # fmt: skip
    backend = checked_backend(cache.device, None, slots.slots, cache.num_slots, rotation)
    backend.write_indexer(inputs, dense(slots.slots), rotation, target, cache.device)
