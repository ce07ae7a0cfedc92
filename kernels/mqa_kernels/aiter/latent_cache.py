"""Writing to a latent cache `[num_blocks, block_size, 576]`, alone or with the queries' RoPE.

A token with a negative slot is skipped. A slot that appears twice ends up undefined.
"""

import torch

from mqa_kernels.aiter.arguments import (
    BYTE_DTYPES,
    as_fp8,
    check_count,
    indices_on,
    leading,
    scalar,
    slots_for,
)
from mqa_kernels.checks import (
    FLOAT_DTYPES,
    Shape,
    check_choice,
    check_int,
    check_same_device,
    check_tensor,
)
from mqa_kernels.formats.latent_layout import ROPE_DIM, VALUE_DIM
from mqa_kernels.latent.rotation import Rotation, Transform, check_transform
from mqa_kernels.latent.vectors import Move, Vectors, check_writable, dense
from mqa_kernels.latent.write_backends import run_moves
from mqa_kernels.operators import operator


@operator("kv_cache")
def concat_and_cache_mla(
    kv_c: torch.Tensor,
    k_pe: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    scale: torch.Tensor | None,
) -> None:
    """Stores `kv_c` `[tokens, 512]` and then `k_pe` `[tokens, 64]`.

    `kv_cache_dtype` "auto" copies, and ignores `scale`. "fp8" divides by it, and saturates.
    """
    check_choice("kv_cache_dtype", kv_cache_dtype, ("auto", "fp8", "fp8_e4m3"))
    dtypes = FLOAT_DTYPES if kv_cache_dtype == "auto" else BYTE_DTYPES
    check_choice(f"the dtype of kv_cache, with {kv_cache_dtype!r},", kv_cache.dtype, dtypes)
    slots, keys = _keys_to_cache(kv_c, k_pe, kv_cache, slot_mapping, "scale", scale)
    run_moves([keys], slots, Transform(), None)


@operator("kv_cache", "q_out")
def fused_qk_rope_concat_and_cache_mla(
    q_nope: torch.Tensor,
    q_pe: torch.Tensor,
    kv_c: torch.Tensor,
    k_pe: torch.Tensor,
    kv_cache: torch.Tensor,
    q_out: torch.Tensor,
    slot_mapping: torch.Tensor,
    k_scale: torch.Tensor | None,
    q_scale: torch.Tensor | None,
    positions: torch.Tensor,
    cos_cache: torch.Tensor,
    sin_cache: torch.Tensor,
    is_neox: bool,
    is_nope_first: bool,
    compute_all_q_rope: bool = False,
) -> None:
    """As `concat_and_cache_mla` with RoPE on `k_pe`, and the same for the queries into `q_out`.

    Each FP8 destination is divided by its scale. A skipped token's `q_out` is left alone, unless
    `compute_all_q_rope`.
    """
    rope_first = not is_nope_first
    slots, keys = _keys_to_cache(kv_c, k_pe, kv_cache, slot_mapping, "k_scale", k_scale, rope_first)
    tokens, nope_dim, device = len(slots), kv_c.shape[-1], kv_cache.device
    q_nope = first_rows("q_nope", q_nope, tokens, ("heads", nope_dim), device)
    heads = q_nope.shape[1]
    q_pe = first_rows("q_pe", q_pe, tokens, (heads, ROPE_DIM), device)
    q_out = leading("q_out", q_out, tokens)
    check_same_device(device, q_out=q_out)
    shape = tokens, heads, nope_dim + ROPE_DIM
    queries = Move(
        Vectors(dense(q_nope), dense(q_pe)),
        _destination("q_out", q_out, shape, "q_scale", q_scale, rope_first),
        "always" if compute_all_q_rope else "if_slot",
    )
    rotation = rotation_for(tokens, positions, cos_cache, sin_cache, is_neox, device)
    run_moves([keys, queries], slots, Transform(rotation=rotation), None)


def first_rows(
    name: str, tensor: torch.Tensor, tokens: int, row: Shape, device: torch.device
) -> torch.Tensor:
    """A float input, of which a padded graph may have more rows than it has slots."""
    check_tensor(name, tensor, ("tokens", *row), FLOAT_DTYPES)
    check_same_device(device, **{name: tensor})
    return leading(name, tensor, tokens)


def rotation_for(
    tokens: int,
    positions: torch.Tensor,
    cos_cache: torch.Tensor,
    sin_cache: torch.Tensor,
    is_neox: bool,
    device: torch.device,
) -> Rotation:
    """The tables may be `[max_positions, 1, 1, 32]`, as AITER's rotary embedding keeps them."""
    positions = leading("positions", indices_on(device, "positions", positions), tokens)
    cos, sin = (x.squeeze(tuple(range(1, x.ndim - 1))) for x in (cos_cache, sin_cache))
    rotation = Rotation(positions, cos=cos, sin=sin, is_neox=is_neox)
    check_transform(Transform(rotation=rotation), tokens, ROPE_DIM, device)
    return rotation


def _keys_to_cache(
    kv_c: torch.Tensor,
    k_pe: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    scale_name: str,
    scale: torch.Tensor | None,
    rope_first: bool = False,
) -> tuple[torch.Tensor, Move]:
    """The keys and the cache may each have a dimension for their one head."""
    kv_c, k_pe = (x.squeeze(1) if x.ndim == 3 else x for x in (kv_c, k_pe))
    kv_cache = kv_cache.squeeze(2) if kv_cache.ndim == 4 else kv_cache
    check_tensor("kv_c", kv_c, ("tokens", "kv_lora_rank"), FLOAT_DTYPES)
    check_same_device(kv_cache.device, kv_c=kv_c)
    slots, kv_c = slots_for(slot_mapping, kv_c)
    nope_dim = check_int("kv_lora_rank", kv_c.shape[1], 16, VALUE_DIM, multiple_of=16)
    k_pe = first_rows("k_pe", k_pe, len(kv_c), (ROPE_DIM,), kv_cache.device)
    shape = "num_blocks", "block_size", nope_dim + ROPE_DIM
    cache = _destination("kv_cache", kv_cache, shape, scale_name, scale, rope_first)
    check_count("block_size", kv_cache.shape[1])
    return slots.slots, Move(Vectors(dense(kv_c)[:, None], dense(k_pe)[:, None]), cache, "at_slot")


def _destination(
    name: str,
    tensor: torch.Tensor,
    shape: Shape,
    scale_name: str,
    scale: torch.Tensor | None,
    rope_first: bool,
) -> Vectors:
    check_tensor(name, tensor, shape, (*FLOAT_DTYPES, *BYTE_DTYPES))
    check_writable(name, tensor)
    if tensor.dtype in FLOAT_DTYPES:
        return Vectors.of(tensor, rope_first=rope_first)
    descale = scalar(scale_name, scale)
    check_same_device(tensor.device, **{scale_name: descale})
    return Vectors.of(as_fp8(name, tensor), descale, rope_first=rope_first)
