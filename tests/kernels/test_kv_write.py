import pytest
import torch

from mqa_kernels import InvalidArgument, KVCache, KVLayout, write_kv
from tests.support import FN, FNUZ, Golden


def test_golden(target):
    g = Golden("write_kv_shuffled", target.device)
    layout = KVLayout(kv_heads=2, head_dim=64, block_size=64, order="shuffled")
    cache = KVCache(layout, g.k_cache_before.flatten(1), g.v_cache_before.flatten(1))
    write_kv(cache, g.key, g.value, g.slot_mapping, backend=target.backend)
    assert torch.equal(g.k_cache_before, g.expected_k_cache)
    assert torch.equal(g.v_cache_before, g.expected_v_cache)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FN, FNUZ])
@pytest.mark.parametrize("order", ["plain", "shuffled", "shuffled_keys"])
def test_each_layout_is_the_documented_permutation(target, order, dtype):
    layout = KVLayout(kv_heads=3, head_dim=64, block_size=32, dtype=dtype, order=order)
    cache = KVCache.zeros(layout, 2, target.device)
    keys, values = torch.randn(2, 64, 3, 64).to(dtype).to(target.device).bfloat16()
    slots = torch.randperm(64)
    write_kv(cache, keys[slots], values[slots], slots, backend=target.backend)

    keys, values, x = keys.view(2, 32, 3, 64), values.view(2, 32, 3, 64), 16 // dtype.itemsize
    if order != "plain":
        keys = keys.unflatten(3, (-1, x)).permute(0, 2, 3, 1, 4)
    if order == "shuffled":
        values = values.unflatten(1, (-1, x)).permute(0, 3, 1, 4, 2)
    if order == "shuffled_keys":
        values = values.permute(0, 2, 3, 1)
    assert torch.equal(cache.keys.float(), keys.flatten(1).float())
    assert torch.equal(cache.values.float(), values.flatten(1).float())


@pytest.mark.parametrize(("dtype", "largest"), [(FN, 448), (FNUZ, 240)])
def test_fp8_writes_divide_by_the_descale_and_saturate(target, dtype, largest):
    cache = KVCache.zeros(
        KVLayout(kv_heads=1, head_dim=32, block_size=16, dtype=dtype), 1, target.device
    )
    new = torch.zeros(1, 1, 32, device=target.device)
    new[0, 0, :6] = torch.tensor([1000, -1000, torch.inf, 3, -1e-9, torch.nan])
    write_kv(cache, new, new, [0], v_descale=0.5, backend=target.backend)
    keys, values = cache.keys[0, :6].float(), cache.values[0, :6].float()
    assert keys[:5].tolist() == [largest, -largest, largest, 3, 0]
    assert values[:5].tolist() == [largest, -largest, largest, 6, 0]
    assert keys[5].isnan()


def test_float16_writes_saturate(target):
    cache = KVCache.zeros(
        KVLayout(kv_heads=1, head_dim=32, block_size=16, dtype=torch.float16), 1, target.device
    )
    new = torch.full((1, 1, 32), 1e5, device=target.device)
    write_kv(cache, new, -new, [0], backend=target.backend)
    assert (cache.keys[0, 0], cache.values[0, 0]) == (65504, -65504)


@pytest.mark.parametrize("dtype", [FN, FNUZ])
def test_token_scales_fill_the_range(target, dtype):
    layout = KVLayout(
        kv_heads=2, head_dim=64, block_size=16, dtype=dtype, order="shuffled", token_scales=True
    )
    cache = KVCache.zeros(layout, 1, target.device)
    new = torch.randn(2, 16, 2, 64) * 10.0 ** torch.randint(-5, 6, (2, 16, 2, 1))
    new[:, 0] = 0
    write_kv(cache, *new.to(target.device), range(16), backend=target.backend)
    scales = new.abs().amax(3, keepdim=True) / torch.finfo(dtype).max
    expected = (new * (1 / scales.clamp(min=1e-12))).to(dtype).float() * scales
    assert torch.equal(cache.key_scales.view(2, 16).T.cpu(), scales[0, ..., 0])
    assert torch.equal(
        torch.stack(cache.gather(torch.arange(16, device=target.device))).cpu(), expected
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": [0, 0]}, "slots holds 0 more than once"),
        ({"values": torch.ones(2, 1, 64)}, r"values has shape \[2, 1, 64\]"),
        ({"k_descale": 2.0}, "k_descale is 2.0; a write to a torch.bfloat16 cache needs 1"),
        ({"v_descale": float("nan")}, "v_descale is nan"),
    ],
)
def test_a_refused_write_changes_nothing(change, message):
    cache = KVCache.zeros(KVLayout(kv_heads=1, head_dim=32, block_size=16), 1)
    arguments = {"keys": torch.ones(2, 1, 32), "values": torch.ones(2, 1, 32), "slots": [0, 1]}
    with pytest.raises(InvalidArgument, match=message):
        write_kv(cache, **arguments | change)
    assert not cache.keys.any()
