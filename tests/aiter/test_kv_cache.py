import pytest
import torch

from mqa_kernels import Device, aiter
from tests.aiter.support import UNTOUCHED, assert_refused, ints, same_bytes, strided, untouched
from tests.support import FN, FNUZ, Golden

SLOTS = [17, -1, 3, -4, 31]
BF16 = torch.bfloat16


def new_tokens():
    return torch.randn(2, len(SLOTS), 2, 64).to(BF16)


def stored(tokens):
    """What `SLOTS` makes of an untouched plain cache `[2, 16, kv_heads, ...]`."""
    cache = untouched(32, *tokens.shape[1:])
    for slot, token in zip(SLOTS, tokens.float(), strict=True):
        if slot >= 0:
            cache[slot] = token
    return cache.unflatten(0, (2, 16))


def arranged(keys, values, order, dtype):
    """Plain float32 caches in one of AITER's layouts."""
    pack = 16 // dtype.itemsize
    if order != "plain":
        keys = keys.unflatten(3, (-1, pack)).permute(0, 2, 3, 1, 4)
    if order == "asm":
        values = values.unflatten(1, (-1, pack)).permute(0, 3, 1, 4, 2)
    if order == "4-D":
        values = values.permute(0, 2, 3, 1)
    return keys.contiguous().to(dtype), values.contiguous().to(dtype)


def blank(order, dtype, device="cpu"):
    return [x.to(device) for x in arranged(*untouched(2, 2, 16, 2, 64), order, dtype)]


def write(order, *arguments):
    if order == "plain":
        aiter.reshape_and_cache_flash(*arguments)
    else:
        aiter.reshape_and_cache(*arguments, order == "asm")


def test_golden(device):
    g = Golden("write_kv_shuffled", device)
    caches = (g.k_cache_before, g.v_cache_before)
    aiter.reshape_and_cache(g.key, g.value, *caches, g.slot_mapping, "auto", asm_layout=True)
    assert torch.equal(g.k_cache_before, g.expected_k_cache)
    assert torch.equal(g.v_cache_before, g.expected_v_cache)


@pytest.mark.parametrize("order", ["plain", "asm", "4-D"])
def test_auto_copies_into_caches_that_share_one_allocation(device, order):
    new, (keys, values) = new_tokens(), blank(order, BF16, device)
    pool = torch.stack([keys.flatten(1), values.flatten(1)], dim=1)
    caches = pool[:, 0].view(keys.shape), pool[:, 1].view(values.shape)
    write(order, *strided(new.to(device)), *caches, ints(SLOTS, device), "auto", None, None)
    assert all(map(same_bytes, caches, arranged(*map(stored, new), order, BF16)))


@pytest.mark.parametrize(("order", "dtype"), [("plain", FNUZ), ("asm", torch.uint8)])
def test_fp8_divides_by_the_scales(device, order, dtype):
    flavour = Device.of(device).native_fp8.dtype if dtype == torch.uint8 else dtype
    new, caches = new_tokens(), [x.view(dtype) for x in blank(order, flavour, device)]
    scales = torch.tensor([[0.25], [2.0]], device=device)
    write(order, *new.to(device), *caches, ints(SLOTS, device), "fp8", *scales)
    expected = arranged(stored(new[0] * 4), stored(new[1] / 2), order, flavour)
    assert all(map(same_bytes, caches, expected))


@pytest.mark.parametrize(
    ("order", "scale_shape"), [("asm", (2, 2, 16)), ("asm", (2, 2, 16, 1)), ("4-D", (2, 32))]
)
def test_per_token_scales(device, order, scale_shape):
    new, caches = new_tokens(), blank(order, FN, device)
    scales = strided(untouched(2, *scale_shape, device=device))
    aiter.reshape_and_cache_with_pertoken_quant(
        *new.to(device), *caches, *scales, ints(SLOTS, device), order == "asm"
    )
    expected = new.float().abs().amax(3) / 448
    codes = new.float() * (1 / expected[..., None])
    assert all(map(same_bytes, caches, arranged(*map(stored, codes), order, FN)))
    for actual, by_token in zip(scales.cpu(), map(stored, expected), strict=True):
        laid_out = by_token.mT if order == "asm" else by_token.flatten(0, 1).T
        assert torch.equal(actual.flatten(), laid_out.flatten())
        assert (actual != UNTOUCHED).sum() == 3 * 2


@pytest.mark.parametrize("per_token", [False, True])
def test_shuffled_values_may_be_declared_4d(device, per_token):
    new, slots = new_tokens().to(device), ints(SLOTS, device)
    expected, actual = (blank("asm", FN if per_token else BF16, device) for _ in range(2))
    for caches in (expected, [actual[0], actual[1].view(2, 2, 64, 16)]):
        if per_token:
            scales = untouched(2, 2, 2, 16, device=device)
            aiter.reshape_and_cache_with_pertoken_quant(*new, *caches, *scales, slots, True)
        else:
            aiter.reshape_and_cache(*new, *caches, slots, "auto", asm_layout=True)
    assert all(map(same_bytes, actual, (cache.cpu() for cache in expected)))
    assert not same_bytes(actual[1], blank("asm", actual[1].dtype)[1])


def write_arguments(dtype):
    names = ("key", "value", "key_cache", "value_cache")
    tensors = dict(zip(names, [*new_tokens(), *blank("asm", dtype)], strict=True))
    return tensors | {"slot_mapping": ints(SLOTS), "asm_layout": True}


@pytest.mark.parametrize(
    ("dtype", "change", "message"),
    [
        (BF16, {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype is 'fp8_e5m2'"),
        (BF16, {"kv_cache_dtype": "fp8"}, "the dtype of key_cache is torch.bfloat16"),
        (FN, {}, "the dtype of an 'auto' key_cache"),
        (BF16, {"k_scale": torch.tensor([2.0])}, "needs 1"),
        (FN, {"kv_cache_dtype": "fp8", "v_scale": torch.ones(2)}, "v_scale has shape"),
        (FN, {"kv_cache_dtype": "fp8", "v_scale": torch.zeros(1)}, "v_scale is 0.0"),
        (BF16, {"asm_layout": False}, "value_cache has shape"),
        (BF16, {"value_cache": blank("plain", BF16)[1]}, "value_cache has shape"),
        (BF16, {"slot_mapping": ints([0, 1, 2, 3, 32])}, "is 32"),
        (BF16, {"value_cache": strided(blank("asm", BF16)[1])}, "must be contiguous"),
    ],
)
def test_refusals(dtype, change, message):
    arguments = write_arguments(dtype) | {"kv_cache_dtype": "auto"}
    assert_refused(aiter.reshape_and_cache, arguments | change, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v_dequant_scales": untouched(2, 32)}, "v_dequant_scales has shape"),
        ({"slot_mapping": ints([0, 1, 2, 3, 32])}, "is 32; it must be from -1 to 31"),
        ({"value": torch.ones(6, 2, 64)}, r"value has shape \[6, 2, 64\]"),
        ({"key_cache": blank("asm", torch.int8)[0]}, "the dtype of key_cache is torch.int8"),
    ],
)
def test_per_token_refusals(change, message):
    scales = {name: untouched(2, 2, 16) for name in ("k_dequant_scales", "v_dequant_scales")}
    arguments = write_arguments(FN) | scales | change
    assert_refused(aiter.reshape_and_cache_with_pertoken_quant, arguments, message)
