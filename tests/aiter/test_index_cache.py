import pytest
import torch

from mqa_kernels import Device
from mqa_kernels.aiter import cp_gather_indexer_k_quant_cache as gather
from mqa_kernels.aiter import indexer_k_quant_and_cache as write
from tests.aiter.support import UNTOUCHED, assert_refused, ints, same_bytes, strided, untouched
from tests.support import FN, FNUZ, Golden, golden_names, live_slots


@pytest.mark.parametrize("name", golden_names("write_indexer_*"))
def test_write_golden_with_any_negative_slot_skipped(device, name):
    g = Golden(name, device)
    assert (g.slot_mapping < 0).any()
    slots = g.slot_mapping.where(g.slot_mapping >= 0, -9)
    write(strided(g.k), g.cache_before.view(g.fp8_dtype), slots, 128, g.scale_fmt, g.preshuffle)
    assert torch.equal(g.cache_before, g.expected_cache)


@pytest.mark.parametrize("scale_fmt", [None, "ue8m0"])
def test_a_byte_cache_has_the_devices_flavour(device, scale_fmt):
    flavour = Device.of(device).native_fp8
    cache = torch.zeros(1, 64, 132, dtype=torch.uint8, device=device)
    k = torch.full((1, 128), 3 * flavour.largest, dtype=torch.bfloat16, device=device)
    write(k, cache, ints([0], device), 128, scale_fmt, True)
    scale = cache.flatten()[64 * 128 :].view(torch.float32)[0].item()
    assert scale == (4 if scale_fmt else 3)
    assert same_bytes(cache[0, 0, :1], flavour.encode(k[0, :1].cpu() / scale))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quant_block_size": 64}, "quant_block_size is 64; it must be one of 128"),
        ({"scale_fmt": "mxfp8"}, "scale_fmt is 'mxfp8'"),
        ({"slot_mapping": ints([0, 16])}, "is 16; it must be from -1 to 15"),
        ({"kv_cache": torch.zeros(1, 16, 132)}, "the dtype of kv_cache"),
        ({"kv_cache": strided(torch.zeros(1, 16, 132).byte())}, "must be contiguous"),
    ],
)
def test_write_refusals(change, message):
    arguments = {
        "k": torch.ones(2, 128),
        "kv_cache": torch.zeros(1, 16, 132).byte(),
        "slot_mapping": ints([0, 1]),
        "quant_block_size": 128,
        "scale_fmt": "ue8m0",
    }
    assert_refused(write, arguments | change, message)


@pytest.mark.parametrize(
    ("scale_shape", "scale_dtype"), [((), torch.float32), ((1,), torch.float32), ((4,), FN)]
)
@pytest.mark.parametrize("name", ["fp8_paged_block64", "fp8_paged_preshuffle_block16"])
def test_gather_golden(device, monkeypatch, name, scale_shape, scale_dtype):
    monkeypatch.setattr("mqa_kernels.indexer.torch_backend._GATHERED_AT_ONCE", 50)
    g = Golden(name, device)
    keys = strided(untouched(137, 128, device=device, dtype=FN))
    scales = untouched(137, *scale_shape, device=device, dtype=scale_dtype)
    g.block_tables[1] = -1
    offsets = ints([0, 70, 70, 135], device)
    gather(g.kv_cache[:, :, 0], keys, scales, g.block_tables, offsets, g.preshuffle)
    slots = live_slots(g.block_tables.cpu(), [70, 0, 65], g.block_size)
    assert same_bytes(keys[:135], g.k_values.flatten(0, 1)[slots])
    assert same_bytes(scales[:135].flatten(), g.k_scales.flatten()[slots])
    assert (keys[135:].float() == UNTOUCHED).all()
    assert (scales[135:].float() == UNTOUCHED).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seq_lens": ints([0, 2, 5])}, r"cu_seq_lens\[2\] is 5"),
        ({"cu_seq_lens": ints([0, 3, 2])}, "must not be below"),
        ({"block_table": ints([[0], [1]])}, "is 1; it must be from 0 to 0"),
        ({"dst_k": untouched(4, 128, dtype=FNUZ)}, "the dtype of dst_k"),
        ({"dst_scale": untouched(3, 1)}, "dst_scale has shape"),
    ],
)
def test_gather_refusals(change, message):
    arguments = {
        "kv_cache": torch.zeros(1, 16, 132).to(FN),
        "dst_k": untouched(4, 128, dtype=FN),
        "dst_scale": untouched(4, 1),
        "block_table": ints([[0], [0]]),
        "cu_seq_lens": ints([0, 2, 4]),
    }
    assert_refused(gather, arguments | change, message)
