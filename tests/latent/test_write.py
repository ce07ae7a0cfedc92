"""`write_latent` stores the peers' bytes, and no others."""

import pytest
import torch

from mqa_kernels import (
    DeviceSlots,
    IndexCache,
    IndexLayout,
    InvalidArgument,
    LatentCache,
    LatentLayout,
    RMSNorm,
    Rotation,
    reference_rotate,
    write_latent,
)
from mqa_kernels.formats.latent_layout import TOKENS
from tests.latent.writes import FREQUENCIES, assert_stored, noise
from tests.support import Golden

every_format = pytest.mark.parametrize("format", TOKENS)


def written(target, format, keys, **options):
    """The keys as they read back."""
    cache = LatentCache.zeros(LatentLayout(format=format, block_size=4), 2, target.device)
    slots = torch.arange(len(keys), device=target.device)
    write_latent(cache, keys.to(target.device), slots, backend=target.backend, **options)
    return cache.gather(slots).cpu()


@pytest.mark.parametrize("size", [656, 584])
def test_the_bytes_are_flash_mlas(target, size):
    g = Golden(f"mla_quantize_{size}", target.device)
    blocks, keys = torch.full_like(g.expected_cache, 0xAB).flatten(1), g.k.flatten(0, 2)
    layout = LatentLayout(format=f"fp8_{size}", block_size=g.block_size)
    cache = LatentCache.from_blocks(layout, blocks)
    write_latent(cache, keys, range(len(keys)), backend=target.backend)
    assert torch.equal(blocks, g.expected_cache.flatten(1))


@pytest.mark.parametrize("as_scalar", [float, torch.clone])
def test_the_bytes_are_aiters(target, as_scalar):
    g = Golden("mla_write_fp8", target.device)
    layout = LatentLayout(format="fp8_e4m3fn", block_size=g.block_size)
    cache = LatentCache.from_blocks(layout, g.cache_before.flatten(1))
    keys, descale = torch.cat([g.kv_c, g.k_pe], dim=1), as_scalar(g.scale)
    write_latent(cache, keys, g.slot_mapping, kv_descale=descale, backend=target.backend)
    assert torch.equal(g.cache_before, g.expected_cache)


@every_format
def test_keys_read_back_and_every_back_end_stores_the_same(target, format):
    layout = LatentLayout(format=format, block_size=3)
    before, slots = noise(4, layout.block_bytes), torch.tensor([10, -1, 0, 5, 11, -1, 3])
    sizes = torch.randint(-3, 5, (7, 10)).exp2().repeat_interleave(64, dim=1)
    keys = (torch.randn(7, 640) * sizes).to(target.device)[:, 8 : 8 + layout.head_dim]
    expected, actual = before.clone(), before.to(target.device, copy=True)
    write_latent(LatentCache.from_blocks(layout, expected), keys.cpu(), slots)
    write_latent(LatentCache.from_blocks(layout, actual), keys, slots, backend=target.backend)
    assert torch.equal(actual.cpu(), expected)
    assert torch.equal(expected[2], before[2])
    assert (expected != before).sum() <= 5 * layout.block_bytes // 3
    assert_stored(LatentCache.from_blocks(layout, actual), slots[slots >= 0], keys[slots >= 0])


@every_format
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_stays_one_and_harms_no_neighbour(target, format):
    keys = torch.ones(2, TOKENS[format].head_dim)
    keys[0, 3] = keys[1, -1] = torch.nan
    keys[1, 200] = torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32)  # NVIDIA's NaN
    torch.testing.assert_close(written(target, format, keys), keys, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("format", "largest"), [("fp8_e4m3fn", 448), ("fp8_e4m3fnuz", 240), ("float16", 65504)]
)
def test_a_write_saturates(target, format, largest):
    keys = torch.tensor([[1e6], [-1e6], [torch.inf]]).expand(3, 576)
    assert torch.equal(written(target, format, keys), keys.sign() * largest)


@pytest.mark.parametrize("format", ["fp8_656", "fp8_584_fnuz", "fp8_544"])
def test_a_scale_fits_the_finite_elements_of_its_group(target, format):
    keys = torch.tensor([[0.0], [2.0**100], [1.0]]).repeat(1, TOKENS[format].head_dim)
    keys[2, 0] = torch.inf
    stored = written(target, format, keys)
    assert torch.equal(stored[:, 1:], keys[:, 1:])
    assert 1 < stored[2, 0] < 2


@pytest.mark.parametrize("format", ["bfloat16_512", "fp8_584", "fp8_656"])
def test_a_write_can_normalise_and_rotate(target, format):
    cache = LatentCache.zeros(LatentLayout(format=format, block_size=2), 4, target.device)
    keys = torch.randn(5, cache.layout.head_dim).to(target.device, torch.bfloat16) * 9
    norm = RMSNorm(torch.nn.Parameter(torch.rand_like(keys[0]) + 0.5))
    positions = torch.tensor([7, 0, 99_999, 3, 4], device=target.device)
    steps = {"norm": norm, "rotation": Rotation(positions, FREQUENCIES.to(target.device))}
    slots = torch.tensor([6, 1, 0, 7, 3])
    write_latent(cache, keys, slots, **steps, backend=target.backend)
    assert_stored(cache, slots, reference_rotate(keys, **steps))


@pytest.mark.parametrize(
    ("format", "slot"),
    [("bfloat16", 3_728_271), ("fp8_e4m3fn", 7_456_541), ("fp8_584", 7_456_541)],
)
def test_an_offset_past_4_gib_does_not_wrap(target, format, slot):
    layout = LatentLayout(format=format)
    blocks = torch.empty(
        slot // 64 + 1, layout.block_bytes, dtype=torch.uint8, device=target.device
    )
    blocks[-1] = 0
    cache = LatentCache.from_blocks(layout, blocks)
    keys = torch.full((1, layout.head_dim), 3.0, device=target.device)
    write_latent(cache, keys, [slot], backend=target.backend)
    assert torch.equal(cache.gather(torch.tensor([slot], device=target.device)), keys)


def test_a_kernel_skips_slots_outside_the_cache(triton_target):
    layout, device = LatentLayout(format="fp8_584", block_size=2), triton_target.device
    pool = torch.zeros(4, layout.block_bytes, dtype=torch.uint8, device=device)
    cache = LatentCache.from_blocks(layout, pool[1:3])
    slots = torch.tensor([4, -2, 2**32, -(2**63), 2**63 - 1, 3], device=device)
    write_latent(cache, torch.ones(6, 512, device=device), DeviceSlots(slots), backend="triton")
    assert not pool[[0, 1, 3]].any()
    assert cache.gather(torch.arange(4, device=device)).sum(dim=1).tolist() == [0, 0, 0, 512]


def test_no_tokens_are_no_error(target):
    assert written(target, "fp8_656", torch.empty(0, 576)).shape == (0, 576)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keys": torch.ones(2, 512)}, r"keys has shape \[2, 512\]; it must be \[2, 576\]"),
        ({"keys": torch.ones(2, 576).double()}, "the dtype of keys is torch.float64"),
        ({"cache": IndexCache.zeros(IndexLayout(), 1)}, "the type of cache is IndexCache"),
        ({"slots": [0, 8]}, r"slots\[1\] is 8; it must be from -1 to 7"),
        ({"slots": DeviceSlots(torch.tensor([0, 8]))}, r"slots\[1\] is 8"),
        ({"slots": [1, 1]}, "slots holds 1 more than once"),
        ({"kv_descale": 0.5}, "kv_descale is 0.5; a write to a fp8_656 cache needs 1"),
        ({"kv_descale": 0.0}, "kv_descale is 0.0; it must be from"),
        ({"norm": RMSNorm(torch.ones(512))}, r"weight has shape \[512\]; it must be \[576\]"),
    ],
)
def test_a_bad_write_is_refused_whole(change, message):
    cache = LatentCache.zeros(LatentLayout(format="fp8_656", block_size=4), 2)
    with pytest.raises(InvalidArgument, match=message):
        write_latent(**{"cache": cache, "keys": torch.ones(2, 576), "slots": [0, 1], **change})
    assert not cache.data.any()
