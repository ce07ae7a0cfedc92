"""Golden vectors, test data and the two comparisons that all tests share."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open

from mqa_kernels import IndexCache, KVCache, LatentCache, write_index_keys, write_kv, write_latent

ROOT = Path(__file__).parent.parent
GOLDEN = ROOT / "tests" / "golden"
FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
FORMATS = {FN: "fp8_e4m3fn", FNUZ: "fp8_e4m3fnuz"}


def golden_names(pattern):
    names = sorted(path.stem for path in GOLDEN.glob(f"{pattern}.safetensors"))
    assert names, pattern
    return names


class Golden:
    """A file's tensors and arguments as attributes. Dtypes are torch's; what is absent is None."""

    def __init__(self, name, device="cpu"):
        with safe_open(GOLDEN / f"{name}.safetensors", "pt") as file:
            for key, value in json.loads(file.metadata()["args"]).items():
                setattr(
                    self, key, vars(torch).get(value, value) if key.endswith("dtype") else value
                )
            for key in file.keys():  # noqa: SIM118
                setattr(self, key, file.get_tensor(key).to(device, copy=True))

    def __getattr__(self, name):
        return None


def as_tensor(array):
    if isinstance(array, np.ndarray):
        array = torch.from_numpy(array.astype(np.float64))
    return array.cpu().double()


def assert_logits(actual, expected, tolerance):
    """The same -inf mask, and every logit within `tolerance` of the largest."""
    actual, expected = as_tensor(actual), as_tensor(expected)
    finite = expected[expected.isfinite()]
    scale = float(finite.abs().max()) if len(finite) else 0.0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)


def assert_attention(actual, expected, tolerance=5e-3):
    """Judges each row by its own norm, so that one wrong row cannot hide among right ones."""
    actual, expected = as_tensor(actual), as_tensor(expected)
    assert actual.shape == expected.shape
    errors, norms = (actual - expected).flatten(1).norm(dim=1), expected.flatten(1).norm(dim=1)
    assert (errors <= tolerance * norms).all(), f"relative errors by row: {errors / norms}"


def random_tables(lens, block_size):
    """Shuffled block ids, with -1 where none is needed. Returns the tables and the pool's size."""
    counts = [-(-int(length) // block_size) for length in lens]
    ids = torch.randperm(sum(counts) + 1)
    tables = torch.full((len(lens), max(counts, default=0) + 1), -1)
    for table, own in zip(tables, ids[1:].split(counts), strict=True):
        table[: len(own)] = own
    return tables, len(ids)


def live_slots(tables, lens, block_size):
    slots = (tables[:, :, None] * block_size + torch.arange(block_size)).flatten(1)
    return slots[torch.arange(slots.shape[1]) < torch.as_tensor(lens)[:, None]]


def poisoned_blocks(layout, num_blocks, fp8, device):
    """Blocks in which every value and scale is NaN."""
    pattern = [0x80, 0x80, 0xFF, 0xFF] if fp8 == "fp8_e4m3fnuz" else [0xFF] * 4
    word = torch.tensor(pattern, dtype=torch.uint8, device=device)
    return word.repeat(num_blocks, layout.block_bytes // 4)


def random_index_cache(layout, lens, device):
    """A cache with random keys for these sequences and NaN elsewhere, and its tables."""
    tables, num_blocks = random_tables(lens, layout.block_size)
    cache = IndexCache.from_blocks(
        layout, poisoned_blocks(layout, num_blocks, layout.format, device)
    )
    slots = live_slots(tables, lens, layout.block_size)
    keys = torch.randn(len(slots), layout.head_dim) * (torch.rand(len(slots), 1) + 0.5)
    write_index_keys(
        cache, keys.to(device), slots, key_scales="pow2" if layout.fp4 else "exact", backend="torch"
    )
    return cache, tables


def random_kv_cache(layout, lens, device):
    """A cache with random contents for these sequences and NaN elsewhere, and its tables."""
    tables, num_blocks = random_tables(lens, layout.block_size)
    blocks = poisoned_blocks(layout, num_blocks, FORMATS.get(layout.dtype), device)
    cache = KVCache.from_blocks(layout, blocks)
    slots = live_slots(tables, lens, layout.block_size)
    dims = layout.head_dim, layout.value_dim
    keys, values = torch.randn(2, len(slots), layout.kv_heads, max(dims)).to(device)
    write_kv(cache, keys[..., : dims[0]], values[..., : dims[1]], slots, backend="torch")
    return cache, tables


def random_latent_cache(layout, lens, device):
    """A cache with random keys for these sequences and NaN elsewhere, and its tables."""
    tables, num_blocks = random_tables(lens, layout.block_size)
    blocks = poisoned_blocks(layout, num_blocks, FORMATS.get(layout.token.dtype), device)
    cache, slots = (
        LatentCache.from_blocks(layout, blocks),
        live_slots(tables, lens, layout.block_size),
    )
    # Each group of 64 has its own magnitude, so that a scale in the wrong place shows.
    sizes = torch.randint(-2, 2, (len(slots), layout.head_dim // 64)).exp2()
    keys = torch.randn(len(slots), layout.head_dim) * sizes.repeat_interleave(64, dim=1)
    write_latent(cache, keys.to(device), slots, backend="torch")
    return cache, tables
