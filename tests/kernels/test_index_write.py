import pytest
import torch

from mqa_kernels import IndexCache, IndexLayout, InvalidArgument, write_index_keys
from tests.support import FN, FNUZ, FORMATS, Golden, golden_names


@pytest.mark.parametrize("name", golden_names("write_indexer_*"))
def test_golden(target, name):
    g = Golden(name, target.device)
    layout = IndexLayout(
        format=FORMATS[g.fp8_dtype], block_size=g.block_size, shuffled=g.preshuffle
    )
    cache = IndexCache.from_blocks(layout, g.cache_before.flatten(1))
    write_index_keys(cache, g.k, g.slot_mapping, backend=target.backend)
    assert torch.equal(g.cache_before, g.expected_cache)


def written(target, keys, dtype, **options):
    layout = IndexLayout(
        format=FORMATS[dtype], head_dim=keys.shape[1], block_size=16, shuffled=True
    )
    cache = IndexCache.zeros(layout, 8, target.device)
    slots = torch.randperm(128)[: len(keys)]
    write_index_keys(cache, keys.to(target.device), slots, backend=target.backend, **options)
    codes, scales = cache.gather(slots.to(target.device))
    return codes.cpu(), scales.cpu().flatten()


@pytest.mark.parametrize("dtype", [FN, FNUZ])
@pytest.mark.parametrize("head_dim", [32, 96])
def test_exact_scales(target, dtype, head_dim):
    keys = torch.randn(37, head_dim) * 10.0 ** torch.randint(-7, 8, (37, 1))
    keys[0] = 0
    codes, scales = written(target, keys, dtype, key_scales="exact")
    largest = torch.finfo(dtype).max
    assert torch.equal(scales, keys.abs().amax(1).clamp(min=1e-4) / largest)
    expected = (keys * (1 / scales)[:, None]).clamp(-largest, largest).to(dtype)
    assert torch.equal(codes, expected.view(torch.uint8))


@pytest.mark.parametrize("dtype", [FN, FNUZ])
def test_rounding_at_and_around_every_tie(target, dtype):
    values = torch.arange(127, dtype=torch.uint8).view(dtype).float()
    ties = (values + values.roll(1))[1:] / 2
    points = torch.stack(
        [values[1:], ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])]
    )
    keys = torch.nn.functional.pad(
        torch.cat([points, -points]), (0, 2), value=torch.finfo(dtype).max
    )
    codes, scales = written(target, keys, dtype)
    assert (scales == 1).all()
    assert torch.equal(codes, keys.to(dtype).view(torch.uint8))


def test_a_key_that_is_not_finite_gets_a_nan_scale(target):
    keys = torch.ones(4, 32)
    keys[0, 3], keys[1, 5], keys[2, 7] = torch.nan, torch.inf, -torch.inf
    codes, scales = written(target, keys, FN)
    assert scales.isnan().tolist() == [True, True, True, False]
    assert not codes[:3].any()


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ([5, 64, 1], r"slots\[1\] is 64; it must be from -1 to 63"),
        ([5, 6, -2], r"slots\[2\] is -2"),
        ([5, 6, 5], "slots holds 5 more than once"),
        ([5, 6], r"keys has shape \[3, 128\]; it must be \[2, 128\]"),
        ([5.0, 6.0, 7.0], "the dtype of slots is float64"),
    ],
)
def test_a_refused_write_changes_nothing(slots, message):
    cache = IndexCache.zeros(IndexLayout(), 1)
    with pytest.raises(InvalidArgument, match=message):
        write_index_keys(cache, torch.ones(3, 128), slots)
    assert not cache.values.any()
