"""The checks that a GPU gets pass right kernels, and find subtly wrong ones."""

from dataclasses import replace

import pytest
import torch

from mqa_kernels import Device, IndexLayout, KVLayout, LatentLayout
from mqa_kernels.conformance.attention import checks as attention
from mqa_kernels.conformance.attention.variants import AttentionVariant, KVWriteVariant
from mqa_kernels.conformance.families import check_for
from mqa_kernels.conformance.indexer import checks as indexer
from mqa_kernels.conformance.indexer.variants import IndexerVariant, IndexWriteVariant
from mqa_kernels.conformance.latent import checks as latent
from mqa_kernels.conformance.latent.variants import LatentVariant, SparseVariant
from mqa_kernels.conformance.placement import pool_placement
from mqa_kernels.conformance.race import fastest_first
from mqa_kernels.conformance.results import run_check
from mqa_kernels.latent import torch_backend as latent_torch
from tests.conftest import Target
from tests.service.sabotage import Saboteur
from tests.support import FN, FNUZ

CPU, F16, F32 = Device.of("cpu"), torch.float16, torch.float32
INDEX = IndexerVariant(layout=IndexLayout(head_dim=32), heads=8)
KV = AttentionVariant(layout=KVLayout(kv_heads=1, head_dim=32, block_size=16), heads=8)
FP4 = IndexLayout(format="mxfp4", head_dim=96, block_size=7)
SCALED = KVLayout(
    kv_heads=3, head_dim=32, block_size=48, dtype=FNUZ, order="shuffled", token_scales=True
)
LATENT = LatentVariant(layout=LatentLayout(), heads=8)
V4 = SparseVariant(
    layout=LatentLayout(format="fp8_584_fnuz", block_size=3),
    heads=5,
    is_listed=False,
    extra_layout=LatentLayout(format="bfloat16_512"),
    extra_is_listed=True,
)
CORNERS = [
    replace(LATENT, heads=100, q=FNUZ, sinks=F16),
    replace(V4, q=F32, placement="apart"),
    IndexerVariant(layout=IndexLayout(block_size=1), heads=1, q=FN, q_scales=True, weights=F16),
    IndexerVariant(layout=FP4, heads=3, q=torch.uint8, q_scales=True, placement="apart"),
    replace(KV, heads=1, q=F32, sinks=F16, placement="large_pool"),
    replace(KV, layout=SCALED, heads=21, q=FN, kernel="paged_decode", alibi_slopes=F32),
    IndexWriteVariant(layout=IndexLayout(head_dim=48, block_size=1), keys=F32, key_scales="exact"),
    IndexWriteVariant(layout=FP4, keys=F16, placement="apart"),
    KVWriteVariant(layout=KV.layout, keys=F32, values=F16),
    KVWriteVariant(layout=SCALED, placement="apart"),
]


@pytest.fixture(autouse=True)
def _thorough_on_a_cpu_too(monkeypatch):
    for module in (indexer, attention, latent):
        monkeypatch.setattr(module, "_brief", module._thorough)


@pytest.mark.parametrize("variant", CORNERS, ids=str)
@pytest.mark.parametrize(
    ("where", "backend"), [("cpu", "torch"), pytest.param("cuda", "triton", marks=pytest.mark.gpu)]
)
def test_right_kernels_pass_for_rare_variants(variant, where, backend):
    device = Device.of(where)
    assert run_check(check_for(variant, device), backend, device).failure is None


def last_key_of_a_tile(q, q_scales, weights, cache, plan, pause, out):
    out[:, 255:256] *= 0.99


def last_row_of_a_prefill(q, q_scales, weights, cache, plan, pause, out):
    out[50:51] *= 0.99


def starts_at_zero(q, q_scales, weights, cache, plan, pause, out):
    out[:, 0] = out[:, 0].nan_to_num(neginf=0).where(out.isfinite().any(dim=1), out[:, 0])


def bits_follow_the_split(q, q_scales, weights, cache, plan, pause, out):
    out *= 1 + 2e-7 * (plan.spec.split_kv == 3)


def second_round(logits, plan, result):
    result.indices[:, 0] += plan.segments.rounds - 1


def nans_not_counted(logits, plan, result):
    result.nan_counts.zero_()


def merge(q, cache, plan, scoring, pause, output, lse):
    output *= 1.01 if plan.spec.split_kv > 1 else 1


def window(q, cache, plan, scoring, pause, output, lse):
    lse[next(plan.work()).host_rows().start > 0] += 1e-3


def reads_unused_slots(q, cache, plan, scoring, pause, output, lse):
    output += 0 * cache.values[next(plan.work()).tables[0, :4]].sum()


def last_head_of_a_split_row(results, q, cache, plan, *_):
    results.output[0, -1] *= 1.01 if plan.spec.split_kv > 1 else 1


def drops_the_second_list(results, q, lists, *others):
    latent_torch.sparse(results, q, lists[:1], *others)


def writes_skipped_tokens(cache, keys, values, slots, *_):
    cache.keys[-1, -1] = cache.keys[0, 0] = 0


@pytest.mark.parametrize(
    ("variant", "function", "fault", "message"),
    [
        (INDEX, "logits", last_key_of_a_tile, "logits of decode: the error"),
        (INDEX, "logits", last_row_of_a_prefill, "logits of prefill: the error"),
        (INDEX, "logits", starts_at_zero, "logits of ranges, outside the rows"),
        (INDEX, "logits", bits_follow_the_split, "logits of decode, split"),
        (INDEX, "top_k", second_round, "top-k indices of a row in segments"),
        (INDEX, "top_k", nans_not_counted, "top-k NaN count"),
        (KV, "attend", merge, "'split_kv': 3}: the error"),
        (KV, "attend", window, "log-sum-exp"),
        (KV, "attend", reads_unused_slots, "the error is nan"),
        (LATENT, "dense", last_head_of_a_split_row, "attention with SplitKV 3: the error"),
        (V4, "sparse", drops_the_second_list, "attention with SplitKV 1: the error"),
        (KVWriteVariant(layout=KV.layout), "write", writes_skipped_tokens, "bytes of the keys"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_in_one_corner_is_found(monkeypatch, variant, function, fault, message):
    monkeypatch.setattr(Device, "of", lambda _: replace(CPU, compute_units=132))
    Saboteur(monkeypatch, stand_ins=True).spoil("gluon", function, fault)
    assert message in run_check(check_for(variant, CPU), "gluon", CPU).failure


def test_the_tolerances_are_those_of_the_kernel_tests():
    gpu = replace(CPU, arch="sm_90")
    for device, name in ((CPU, "cpu"), (gpu, "cuda")):
        assert indexer.logits_tolerance(device, INDEX.layout) == Target(name, "").logits_tolerance
    assert indexer.logits_tolerance(gpu, FP4) == 1e-5


def test_a_large_pool_is_a_variant_of_its_own_on_amd_alone():
    blocks, amd = INDEX.cache_kind.nan_blocks(INDEX.layout, 2), replace(CPU, arch="gfx942")
    for placement in ("pool", "large_pool"):
        values = replace(INDEX, placement=placement).place(blocks, amd).values
        assert (pool_placement(values, amd), pool_placement(values, CPU)) == (placement, "pool")


def test_the_default_order_holds_within_the_margin():
    times = {"triton": 104, "gluon_hopper": 102, "gluon": 100}
    assert fastest_first(times) == ["gluon_hopper", "gluon", "triton"]
