import pytest
import torch

from mqa_kernels import MAX_SPLIT_KV, LogitsPlan, aiter
from mqa_kernels.aiter import deepgemm_fp8_paged_mqa_logits as paged_logits
from tests.aiter.support import UNTOUCHED, assert_refused, everywhere, ints, strided, untouched
from tests.support import FN, FNUZ, Golden, assert_logits, golden_names


def paged_case(name="fp8_paged_next2", device="cpu"):
    g = Golden(name, device)
    return g.expected, {
        "q_fp8": g.q.view(g.fp8_dtype),
        "kv_cache": g.kv_cache,
        "weights": g.weights,
        "out_logits": untouched(*g.expected.shape, device=device),
        "context_lens": g.context_lens,
        "kv_indices": g.block_tables,
        "max_model_len": g.max_model_len,
        "Preshuffle": g.preshuffle,
        "KVBlockSize": g.block_size,
    }


def paged(arguments, **changes):
    arguments = arguments | {"out_logits": arguments["out_logits"].clone()} | changes
    paged_logits(**arguments)
    return arguments["out_logits"]


def ragged_case(name="fp8_ragged", device="cpu"):
    g = Golden(name, device)
    return g.expected, {
        "Q": g.q.view(g.fp8_dtype),
        "KV": g.kv.view(g.fp8_dtype),
        "kv_scales": g.kv_scales,
        "weights": g.weights,
        "cu_starts": g.cu_starts,
        "cu_ends": g.cu_ends,
    }


@pytest.fixture
def plans(monkeypatch):
    """The plans that calls make, since no result shows how the work was divided."""
    made, make = [], LogitsPlan.of

    def recording(spec, rows):
        made.append(make(spec, rows))
        return made[-1]

    monkeypatch.setattr(LogitsPlan, "of", recording)
    return made


@pytest.mark.parametrize("name", golden_names("fp8_paged_*"))
def test_paged_golden_under_every_schedule(device, fp8_tolerance, name):
    expected, arguments = paged_case(name, device)
    actual = paged(arguments)
    assert_logits(actual, expected, fp8_tolerance)
    for schedule in ({"SplitKV": 1}, {"SplitKV": 3}, {"VarCtxSchedule": ints([1], device)}):
        assert torch.equal(paged(arguments, **schedule), actual)


@pytest.mark.parametrize(
    ("options", "split_kv"),
    [
        ({"TotalCuCount": 256, "SplitKV": 7}, 7),
        ({"SplitKV": 10**30}, MAX_SPLIT_KV),
    ],
)
def test_a_split_is_the_callers(plans, options, split_kv):
    paged(paged_case()[1], **options)
    assert [(plan.schedule, plan.split_kv) for plan in plans] == [("legacy", split_kv)]


@pytest.mark.parametrize("hints", [{}, {"TotalCuCount": 304, "WavePerEU": 1}])
def test_without_a_split_the_work_is_balanced(plans, hints):
    paged(paged_case()[1], **hints)
    assert [plan.schedule for plan in plans] == ["balanced"]


@everywhere
def test_a_split_is_clamped_to_the_limit_on_work_items(device, fp8_tolerance, plans, monkeypatch):
    monkeypatch.setattr("mqa_kernels.planning.schedule.MAX_WORK_ITEMS", 8)
    expected, arguments = paged_case(device=device)
    assert_logits(paged(arguments, SplitKV=100), expected, fp8_tolerance)
    assert plans[0].spec.counts[0].items == 8


def test_a_row_may_end_below_0(device):
    _, arguments = paged_case("fp8_paged_block64", device)
    actual = paged(arguments, context_lens=ints([[-3], [2], [0]], device))
    assert actual.isfinite().sum(1).tolist() == [0, 2, 0]


def test_tables_and_lengths_may_have_spare_rows(device):
    _, arguments = paged_case(device=device)
    names = ("context_lens", "kv_indices")
    longer = {name: torch.cat([arguments[name], arguments[name] + 9999]) for name in names}
    assert torch.equal(paged(arguments, **longer), paged(arguments))


def test_a_varctx_schedule_is_balanced_and_goes_on_past_an_empty_sequence(plans):
    expected, arguments = paged_case()
    arguments["context_lens"][1] = 0
    expected[2:4] = -torch.inf
    schedule = aiter.deepgemm_fp8_paged_mqa_logits_schedule(3, 2, arguments["context_lens"], 320)
    assert_logits(paged(arguments, VarCtxSchedule=schedule), expected, 1e-5)
    assert plans[0].schedule == "balanced"


@pytest.mark.parametrize("split_kv", [2, 0, True])
def test_a_split_with_a_schedule_is_refused_before_any_tensor_is_looked_at(split_kv):
    with pytest.raises(ValueError, match="cannot be set with VarCtxSchedule"):
        paged_logits(*[None] * 7, VarCtxSchedule=object(), SplitKV=split_kv)


@pytest.mark.parametrize("clean", [True, False])
@pytest.mark.parametrize("step", [1, 2])
def test_stores_stay_inside_max_model_len(device, fp8_tolerance, step, clean):
    expected, arguments = paged_case(device=device)
    buffer = untouched(8, 336 * step, device=device)
    out = buffer[1:7, ::step]
    paged(arguments, out_logits=out, clean_logits=clean)
    outside = expected.isinf()
    assert (out[:, :320][outside] == (-torch.inf if clean else UNTOUCHED)).all()
    assert_logits(out[:, :320][~outside], expected[~outside], fp8_tolerance)
    out[:, :320] = UNTOUCHED
    assert (buffer == UNTOUCHED).all()


def test_strided_inputs(device):
    _, arguments = paged_case(device=device)
    names = ("q_fp8", "weights", "context_lens", "kv_indices")
    actual = paged(arguments, **{name: strided(arguments[name]) for name in names})
    assert torch.equal(actual, paged(arguments))


@pytest.mark.parametrize("name", ["fp8_paged_block1", "fp8_paged_next2"])
def test_a_padded_last_dimension_only_lengthens_the_blocks(device, fp8_tolerance, name):
    expected, arguments = paged_case(name, device)
    cache = arguments["kv_cache"]
    padded = cache.new_full((*cache.shape[:3], 144), 0xFF)
    padded.flatten(1)[:, : cache[0].numel()] = cache.flatten(1)
    assert_logits(paged(arguments, kv_cache=padded), expected, fp8_tolerance)


def test_a_typed_cache_keeps_its_own_flavour():
    _, arguments = paged_case("fp8_paged_fnuz")
    codes = arguments["q_fp8"].view(torch.uint8)
    codes[codes & 0x7F == 0x7F] = 0  # NaN in the other flavour.
    expected = paged(arguments)
    actual = paged(arguments, q_fp8=codes.view(FN), kv_cache=arguments["kv_cache"].view(FNUZ))
    assert torch.equal(actual, 2 * expected)


@everywhere
def test_an_empty_batch(device):
    _, arguments = paged_case(device=device)
    names = ("q_fp8", "weights", "out_logits", "context_lens", "kv_indices")
    assert paged(arguments, **{name: arguments[name][:0] for name in names}).shape == (0, 320)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({"SplitKV": bad}, "must be None or a positive int") for bad in (0, -1, True, 2.0)),
        ({"KVBlockSize": 1}, "KVBlockSize is 1; it must be one of 64"),
        ({"TotalCuCount": 0}, "TotalCuCount is 0"),
        ({"WavePerEU": 0}, "WavePerEU is 0"),
        ({"max_model_len": 8}, "max_model_len is 8"),
        ({"out_logits": untouched(6, 319)}, "dimension 1 must be 320 or more"),
        ({"out_logits": untouched(1, 320).expand(6, 320)}, "must not overlap"),
        ({"q_fp8": torch.ones(3, 2, 64, 128)}, "the dtype of q_fp8"),
        ({"weights": torch.ones(6, 32)}, r"weights has shape \[6, 32\]"),
        ({"kv_indices": ints([[9] * 5] * 3)}, "is 9; it must be from 0 to 8"),
        ({"kv_indices": ints([[0] * 5] * 2)}, r"kv_indices has shape \[2, 5\]"),
        ({"kv_cache": torch.zeros(9, 64, 1, 128).byte()}, "must be 132 or more"),
        ({"kv_cache": torch.zeros(9, 64, 1, 144).byte()[..., :132]}, "must be contiguous"),
    ],
)
def test_paged_refusals(change, message):
    assert_refused(paged_logits, paged_case()[1] | change, message)


@pytest.mark.parametrize("name", golden_names("fp8_ragged*"))
def test_ragged_golden(device, fp8_tolerance, name):
    expected, arguments = ragged_case(name, device)
    actual = aiter.fp8_mqa_logits(**arguments)
    assert_logits(actual, expected, fp8_tolerance)
    assert actual.stride(0) % 256 == 0

    arguments["kv_scales"] = arguments["kv_scales"][:, None]
    unclean = aiter.fp8_mqa_logits(*map(strided, arguments.values()), clean_logits=False)
    assert torch.equal(unclean[expected.isfinite()], actual[expected.isfinite()])


@everywhere
def test_ragged_bounds_are_clipped_to_the_keys(device):
    _, arguments = ragged_case(device=device)

    def run(starts, ends):
        bounds = {"cu_starts": ints(starts * 4, device), "cu_ends": ints(ends * 4, device)}
        return aiter.fp8_mqa_logits(**arguments | bounds)

    actual = run([-5, 300, 400, 9], [10, 999, 500, -2])
    assert actual.isfinite().sum(1).tolist() == [10, 20, 0, 0] * 4
    assert torch.equal(actual, run([0, 300, 0, 0], [10, 320, 0, 0]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"KV": torch.zeros(320, 128).byte()}, "the dtype of KV"),
        ({"kv_scales": torch.ones(319)}, r"has shape \[319\]; it must be \[320\]"),
        ({"cu_ends": ints([1] * 17)}, r"cu_ends has shape \[17\]"),
    ],
)
def test_ragged_refusals(change, message):
    assert_refused(aiter.fp8_mqa_logits, ragged_case()[1] | change, message)
