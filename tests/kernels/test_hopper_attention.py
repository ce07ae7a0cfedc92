"""Hopper's prefill kernel against the reference. Memory that no row sees is NaN throughout."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mqa_kernels import (
    Device,
    DeviceRows,
    KVLayout,
    Rows,
    Scoring,
    attend,
    plan_attention,
    reference_attention,
)
from mqa_kernels.graphs import capturing
from tests.conftest import Target, skip_without
from tests.kernels.test_attention import BF16, FP16, check_against_reference
from tests.support import FN, FNUZ, assert_attention, random_kv_cache

pytestmark = pytest.mark.gpu

# New rows and length: prefills that fill one warpgroup and all, on and off the tiles' edges,
# beside a decode row, rows with no key, and more rows than keys.
BATCH = [(2, 443), (9, 256), (1, 300), (60, 700), (3, 0), (131, 131), (30, 17)]


@pytest.fixture
def target():
    skip_without("gluon_hopper")
    return Target("cuda", "gluon_hopper")


def layout_of(head_dim, dtype, order, block_size):
    return KVLayout(kv_heads=2, head_dim=head_dim, block_size=block_size, dtype=dtype, order=order)


@pytest.mark.parametrize(
    ("head_dim", "dtype", "order", "block_size", "group"),
    [
        (64, BF16, "shuffled", 64, 8),
        (64, FN, "shuffled", 128, 8),
        (128, BF16, "plain", 16, 4),
        (128, FN, "shuffled_keys", 32, 7),
        (64, FP16, "plain", 1, 1),
        (64, FNUZ, "plain", 48, 64),
        (128, FP16, "shuffled", 48, 5),
        (64, BF16, "shuffled_keys", 256, 16),
        (128, FN, "plain", 64, 8),
        (64, FN, "shuffled", 16, 3),
    ],
    ids=str,
)
def test_layouts_windows_and_splits(target, head_dim, dtype, order, block_size, group):
    layout = layout_of(head_dim, dtype, order, block_size)
    scoring = Scoring(sinks=torch.randn(2 * group, device="cuda"), k_descale=0.5, v_descale=3.0)
    for window, split_kv in [(None, None), (None, 3), (5, 1), (128, None), (300, 2)]:
        options = {"window": window, "split_kv": split_kv}
        check_against_reference(target, layout, BATCH, group, scoring, **options)


@pytest.mark.parametrize(("head_dim", "dtype"), [(64, BF16), (128, FN)], ids=str)
def test_softcap_and_alibi(target, head_dim, dtype):
    layout = layout_of(head_dim, dtype, "shuffled", 64)
    slopes = torch.rand(16, device="cuda") / 8
    for softcap, window in [(2.0, None), (64.0, 200), (65.0, None), (1e6, 200)]:
        scoring = Scoring(softcap=softcap, alibi_slopes=slopes)
        check_against_reference(target, layout, BATCH, 8, scoring, window=window)


@pytest.mark.parametrize("scale", [0.0, 4.0, -0.125])
def test_any_scale(target, scale):
    """The kernel takes a row's peak before it scales, and a tensor's sign is not checked."""
    sinks, descale = torch.zeros(16, device="cuda"), torch.tensor(scale, device="cuda")
    scoring = Scoring(sinks=sinks, softmax_scale=1.0, k_descale=descale)
    check_against_reference(target, layout_of(64, BF16, "shuffled", 64), BATCH, 8, scoring)


def test_results_do_not_depend_on_which_program_takes_a_task(target):
    lens, device = [2000, 900], Device.of("cuda")
    cache, tables = random_kv_cache(layout_of(64, BF16, "shuffled", 64), lens, "cuda")
    rows = Rows.prefill(tables, lens, np.cumsum([0, *lens]))
    q = torch.randn(len(rows), 16, 64, device="cuda").to(BF16)
    scoring, results = Scoring(sinks=torch.zeros(16, device="cuda")), []
    for units in (device.compute_units, 7, 1):
        options = {"backend": target.backend, "device": replace(device, compute_units=units)}
        plan = plan_attention(cache, rows, heads=16, split_kv=1, **options)
        results.append(attend(q, cache, plan, scoring))
    for output, lse in results[1:]:
        assert torch.equal(output, results[0].output)
        assert torch.equal(lse, results[0].lse)


def test_replayed_calls_on_several_streams_each_claim_their_own_tasks(target):
    cache, tables = random_kv_cache(layout_of(64, BF16, "shuffled", 64), [2000], "cuda")
    rows, device = Rows.prefill(tables, [2000], [0, 2000]), Device.of("cuda")
    options = {"backend": target.backend, "device": replace(device, compute_units=8)}
    plan = plan_attention(cache, rows, heads=16, **options)
    q = torch.randn(2000, 16, 64, device="cuda").to(BF16)
    scoring = Scoring(sinks=torch.zeros(16, device="cuda"))
    expected, _ = attend(q, cache, plan, scoring)
    outputs = [torch.full_like(q, torch.nan) for _ in range(6)]
    torch.cuda.synchronize()
    for output, stream in zip(outputs, [torch.cuda.Stream() for _ in range(3)] * 2, strict=True):
        with torch.cuda.stream(stream):
            attend(q, cache, plan, scoring, out=output)
    torch.cuda.synchronize()
    assert all(torch.equal(output, expected) for output in outputs)


def test_a_graph_claims_its_tasks_anew_and_skips_unused_items(target):
    new, longest = [700, 1, 500], [1500, 900, 1500]
    cache, tables = random_kv_cache(layout_of(64, BF16, "shuffled", 64), longest, "cuda")
    lens, offsets = torch.tensor(longest, device="cuda"), np.cumsum([0, *new])
    rows = DeviceRows.prefill(tables.cuda(), lens, torch.from_numpy(offsets).cuda(), sum(new))
    device = replace(Device.of("cuda"), compute_units=8)
    plan = plan_attention(cache, rows, heads=16, backend=target.backend, device=device)
    q = torch.randn(sum(new), 16, 64, device="cuda").to(BF16)
    scoring, sample = Scoring(sinks=torch.zeros(16, device="cuda")), slice(None, None, 25)
    output, _ = attend(q, cache, plan, scoring)
    with capturing(torch.cuda.Stream()) as graph:
        plan.update()
        attend(q, cache, plan, scoring, out=output)
    for step in ([700, 10, 1300], [1500, 900, 0], longest):
        lens.copy_(torch.tensor(step))
        output.fill_(torch.nan)
        graph.replay()
        sampled = Rows.prefill(tables, step, offsets)[sample]
        assert not output.isnan().any()
        assert_attention(output[sample], reference_attention(q[sample], cache, sampled, scoring)[0])
