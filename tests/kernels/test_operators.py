"""Every operator in `torch.ops.mqa_kernels`, under `torch.compile` and `torch.library.opcheck`."""

from functools import cache, partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import mqa_kernels as mqa
from mqa_kernels import IndexLayout, KVLayout, LatentLayout, aiter, deep_gemm, operators
from mqa_kernels.graphs import capturing
from tests.aiter.engines import CASES, index, vllm
from tests.aiter.support import GPU, ints, same_bytes
from tests.latent.writes import WriterStep
from tests.support import FN, FORMATS, Golden, assert_attention, assert_logits


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


class Layers:
    """A decode step of two layers, whose blocks lie in one pool. Equal for equal arguments."""

    def __init__(self, layout, device="cpu"):
        torch.manual_seed(0)
        select, sparse = partial(mqa.plan_select, k=4), partial(mqa.plan_sparse, k=4)
        kind, planners, self.layer = {
            IndexLayout: (mqa.IndexCache, [mqa.plan_logits, select], self.index),
            KVLayout: (mqa.KVCache, [mqa.plan_attention], self.attend),
            LatentLayout: (mqa.LatentCache, [mqa.plan_latent, sparse], self.attend_latent),
        }[type(layout)]
        self.pool = torch.zeros(2, 3, layout.block_bytes, dtype=torch.uint8, device=device)
        self.caches = [kind.from_blocks(layout, blocks) for blocks in self.pool]
        self.lens = ints([0, 0], device)
        rows = mqa.DeviceRows.decode(ints([[2], [1]], device), self.lens)
        slots = torch.tensor([[2], [1]]) * layout.block_size + torch.arange(5)
        self.slots = mqa.DeviceSlots(slots.flatten().to(device))
        self.q = torch.randn(2, 16, layout.head_dim).to(device, torch.bfloat16)
        self.weights = torch.randn(2, 16).to(device)
        self.new = torch.randn(2, 10, 2, layout.head_dim).to(device)
        self.descale = torch.tensor(0.5, device=device)
        self.chosen = ints([[-1, -1], [0, -1]], device)
        self.plans = [plan(self.caches[0], rows, heads=16) for plan in planners]

    def step(self, lens):
        self.lens.copy_(lens)
        for plan in self.plans:
            plan.update()
        return [self.layer(cache, self.new[number]) for number, cache in enumerate(self.caches)]

    def index(self, cache, new):
        mqa.write_index_keys(cache, new[:, 0], self.slots)
        logits = mqa.mqa_logits(self.q, self.weights, cache, self.plans[0])
        return logits, mqa.select(self.q, self.weights, cache, self.plans[1], return_slots=True)[:3]

    def attend(self, cache, new):
        descale = self.descale if cache.layout.dtype == FN else 1.0
        mqa.write_kv(cache, new, -new, self.slots, v_descale=descale)
        return mqa.attend(self.q, cache, self.plans[0], mqa.Scoring(v_descale=descale))

    def attend_latent(self, cache, new):
        mqa.write_latent(cache, new[:, 0], self.slots)
        scoring = mqa.LatentScoring(softmax_scale=self.descale)
        keys, chosen = (mqa.KeyList(cache, x, plan=self.plans[1]) for x in (None, self.chosen))
        dense = mqa.attend_latent(self.q, cache, self.plans[0], scoring)
        return dense, mqa.attend_sparse(self.q, keys, scoring, extra_keys=chosen)


LAYOUTS = {
    "index_fp8": IndexLayout(),
    "index_fp4": IndexLayout(format="mxfp4"),
    "kv_bf16": KVLayout(kv_heads=2, head_dim=64, block_size=16),
    "kv_fp8": KVLayout(kv_heads=2, head_dim=64, block_size=16, dtype=FN, token_scales=True),
    "latent": LatentLayout(format="fp8_584", block_size=16),
}


def assert_step_compiles(layout, device, backend):
    eager, other = Layers(layout, device), Layers(layout, device)
    step = compiled(other.step, backend)
    for lens in ints([[5, 3], [0, 4], [2, 5], [4, 1]], device):
        expected, actual = tree_leaves(eager.step(lens)), tree_leaves(step(lens))
        assert all(torch.equal(*pair) for pair in zip(actual, expected, strict=True))
        assert torch.equal(other.pool, eager.pool)
    assert other.pool.any()
    return eager.pool, other.pool


def assert_case_compiles(name, device, backend):
    case = CASES[name]()
    actual = compiled(case.call, backend)(case.on(device))
    case.check(actual)
    assert all(map(torch.equal, case.defined(actual), case.defined(case.call(case.on(device)))))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_of_the_library_compiles(layout):
    assert_step_compiles(LAYOUTS[layout], "cpu", "aot_eager")


@pytest.mark.parametrize("device", [GPU])
def test_a_latent_step_is_the_same_captured_or_recorded(device):
    captured, eager, host = (Layers(LAYOUTS["latent"], x) for x in (device, device, "cpu"))
    lens = ints([5, 3], device)
    captured.step(lens)
    torch.cuda.synchronize()
    with capturing(torch.cuda.Stream()) as graph:
        results = tree_leaves(captured.step(lens))
    for new in ints([[0, 4], [2, 5], [4, 1]]):
        lens.copy_(new)
        graph.replay()
        assert all(map(torch.equal, results, tree_leaves(eager.step(lens))))
        for actual, expected in zip(results, tree_leaves(host.step(new)), strict=True):
            if actual.ndim == 3:
                assert_attention(actual, expected)


def test_one_function_compiles_for_layouts_of_several_sizes():
    """From the second on, their sizes are symbols. Each plan's layout is a copy of its cache's."""
    attend = compiled(mqa.attend)
    rows = mqa.DeviceRows.decode(ints([[1]]), ints([5]))
    for heads in (2, 4):
        cache, like = (
            mqa.KVCache.from_tensors(*vllm.split(torch.randn(2, heads, 16, 128).bfloat16()))
            for _ in range(2)
        )
        arguments = torch.randn(1, 8, 64), cache, mqa.plan_attention(like, rows, heads=8)
        assert all(map(torch.equal, attend(*arguments), mqa.attend(*arguments)))


@pytest.mark.parametrize("name", CASES)
def test_an_engines_call_compiles(name):
    assert_case_compiles(name, "cpu", "aot_eager")


def schedule_size():
    return aiter.deepgemm_fp8_paged_mqa_logits_schedule(2, 1, ints([2000, 9]), 2048, 256, 2)


def test_the_schedule_that_no_engine_makes_compiles():
    assert compiled(schedule_size)().tolist() == schedule_size().tolist() == [3]


def test_sizes_may_be_dynamic():
    g = Golden("fp8_ragged")

    def best(q, k, scales, weights, starts, ends):
        logits = deep_gemm.fp8_mqa_logits(q, (k, scales), weights, starts, ends)
        indices = starts.new_empty(len(q), index.K)
        aiter.top_k_per_row_prefill(
            logits, starts, ends, indices, None, len(q), *logits.stride(), index.K
        )
        return logits, indices

    dynamic = compiled(best, dynamic=True)
    for rows, stance in ((16, "default"), (5, "fail_on_recompile")):
        q, *rest = (x[:rows].clone() for x in (g.q.view(FN), g.weights, g.cu_starts, g.cu_ends))
        arguments = q, g.kv.view(FN), g.kv_scales, *rest
        with torch.compiler.set_stance(stance):
            logits, indices = dynamic(*arguments)
        assert_logits(logits, g.expected[:rows], 1e-5)
        assert torch.equal(indices, best(*arguments)[1])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8])
def test_keys_and_values_may_arrive_as_views_of_one_tensor(dtype, mode):
    def write(new, keys, values, slots):
        kind = "fp8" if dtype == torch.uint8 else "auto"
        aiter.reshape_and_cache_flash(new, -new, keys, values, slots, kind, None, None)

    with mode():
        new, slots = torch.randn(3, 2, 64), ints([17, -1, 4])
        expected, actual = (torch.zeros(2, 2, 16, 128, dtype=dtype) for _ in range(2))
        write(new, *vllm.split(expected), slots)
        compiled(write)(new, *vllm.split(actual), slots)
    assert expected.any()
    assert same_bytes(actual, expected)


@pytest.mark.parametrize("device", [GPU])
def test_the_default_backend_gives_the_same_and_copies_no_cache(device, monkeypatch):
    for name in ("vllm-write_to_a_joint_cache-fp8_heads_first", "vllm-deep_gemm_paged-fp8"):
        assert_case_compiles(name, device, "inductor")

    written, call = set(), operators._call

    def noting_writes(function, args, kwargs):
        if function.__name__.startswith("_write"):
            written.add(args[0].untyped_storage().data_ptr())
        call(function, args, kwargs)

    monkeypatch.setattr(operators, "_call", noting_writes)
    for layout in ("index_fp8", "kv_fp8"):
        written.clear()
        pools = assert_step_compiles(LAYOUTS[layout], device, "inductor")
        assert written == {pool.data_ptr() for pool in pools}


def has_fp8(args):
    return any(isinstance(x, torch.Tensor) and x.dtype in FORMATS for x in args)


class Calls(TorchDispatchMode):
    """Keeps one call of each of our operators, without FP8 if there is such a call."""

    def __init__(self):
        super().__init__()
        self.by_name = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_first = op.name() not in self.by_name
        if op.namespace == "mqa_kernels" and (is_first or has_fp8(self.by_name[op.name()][1])):
            self.by_name[op.name()] = op, tree_map_only(torch.Tensor, torch.clone, args)
        return op(*args, **kwargs or {})


@cache
def sample_calls():
    """Returns the layers too, since a plan's name is valid only while the plan exists."""
    layers = [Layers(layout) for layout in LAYOUTS.values()]
    cases = [make() for make in CASES.values()]
    with pytest.MonkeyPatch.context() as patch, Calls() as calls:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        for own in layers:
            own.step(ints([5, 3]))
        for case in cases:
            case.call(case.on("cpu"))
        schedule_size()
        WriterStep()()
    return calls.by_name, layers


OPERATORS = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("mqa_kernels::")]


@pytest.mark.parametrize("name", sorted(OPERATORS))
def test_opcheck(name):
    op, args = sample_calls()[0][name]
    parts = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    # Its test of the schema compares tensors by `allclose`, which has no FP8. Ours is below.
    parts += [] if has_fp8(args) else ["test_schema"]
    assert torch.library.opcheck(op, args, test_utils=parts) == dict.fromkeys(parts, "SUCCESS")

    copies = tree_map_only(torch.Tensor, torch.clone, args)
    assert op(*copies) is None
    for declared, before, after in zip(op._schema.arguments, args, copies, strict=False):
        if isinstance(before, torch.Tensor) and not declared.is_write:
            assert same_bytes(after, before), declared.name
