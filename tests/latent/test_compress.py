"""V4's compressor, against AITER's and ATOM's vectors and against whole sequences."""

import random

import pytest
import torch

import mqa_kernels as mqa
from mqa_kernels import CompressorState, DeviceSlots, InvalidArgument, RMSNorm, Rotation
from tests.latent.writes import FREQUENCIES, assert_stored, tables
from tests.support import Golden, assert_attention, golden_names


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), rtol=1e-5, atol=1e-5)


def golden_step(target, g, cache, **options):
    """Entries go to the first slots. Returns the state."""
    counts, tokens = g.cu_seqlens.diff(), torch.arange(len(g.kv), device=target.device)
    positions = tokens + (g.start_positions - g.cu_seqlens[:-1]).repeat_interleave(counts)
    completes = (positions + 1) % g.ratio == 0
    state = CompressorState(g.kv_state.clone(), g.score_state.clone())
    mqa.compress(
        cache, g.kv, g.gate, completes.cumsum(0) * completes - 1, ratio=g.ratio, state=state,
        state_slots=g.state_slots.repeat_interleave(counts),
        rotation=Rotation(positions, cos=g.cos_cache, sin=g.sin_cache),
        norm=RMSNorm(g.norm_weight, g.rms_eps), ape=g.ape, backend=target.backend, **options,
    )  # fmt: skip
    return state


@pytest.mark.parametrize("name", golden_names("mla_v4_compress_*"))
def test_entries_and_state_are_the_peers(target, name):
    g = Golden(name, target.device)
    entries = torch.full_like(g.expected, torch.nan)
    state = golden_step(target, g, entries)
    assert_close(entries, g.expected)
    if g.expected_kv_state is not None:
        expected = g.expected_kv_state, g.expected_score_state
        torch.testing.assert_close(tuple(state), expected, rtol=0, atol=0, equal_nan=True)
    if g.expected_hadamard is not None:
        golden_step(target, g, entries, hadamard=True)
        assert_close(entries, g.expected_hadamard)


def test_codes_and_scales_are_those_of_aiters_packed_form(target):
    g = Golden("mla_v4_compress_ratio4", target.device)
    cache = mqa.LatentCache.zeros(
        mqa.LatentLayout(format="fp8_584", block_size=1), 3, target.device
    )
    golden_step(target, g, cache)
    assert torch.equal(cache.data[:, :448], g.expected_packed[:, :448])
    assert torch.equal(cache.scales[:, :7].repeat_interleave(2, 1), g.expected_packed[:, 448:462])
    assert torch.equal(cache.data[:, 448:].view(torch.bfloat16), g.expected_rope)


@pytest.mark.parametrize("format", ["bfloat16_512", "float16_512", "fp8_584_fnuz", "fp8_544"])
def test_entries_go_into_any_latent_cache_of_512(target, format):
    g = Golden("mla_v4_compress_ratio4", target.device)
    cache = mqa.LatentCache.zeros(mqa.LatentLayout(format=format, block_size=2), 2, target.device)
    golden_step(target, g, cache)
    assert_stored(cache, torch.arange(3), g.expected)


@pytest.mark.parametrize(
    ("layout", "key_scales", "hadamard"),
    [
        (mqa.IndexLayout(block_size=2), "exact", False),
        (mqa.IndexLayout(format="fp8_e4m3fnuz", shuffled=True), "pow2", True),
        (mqa.IndexLayout(format="mxfp4", shuffled=True), "pow2", True),
    ],
)
def test_entries_go_into_an_index_cache_as_its_own_writer_puts_them(
    target, layout, key_scales, hadamard
):
    g = Golden("mla_v4_compress_indexer", target.device)
    actual, expected = (mqa.IndexCache.zeros(layout, 2, target.device) for _ in range(2))
    golden_step(target, g, actual, key_scales=key_scales, hadamard=hadamard)
    keys = g.expected_hadamard if hadamard else g.expected
    mqa.write_index_keys(expected, keys, range(4), key_scales=key_scales, backend="torch")
    assert torch.equal(actual.values, expected.values)
    torch.testing.assert_close(actual.scales, expected.scales, rtol=1e-5, atol=0)


class Sequences:
    """Three sequences, fed as the service feeds them: through views, with ends for positions."""

    ENTRIES = 16

    def __init__(self, target, ratio, head_dim, speculative_tokens):
        self.target, self.ratio, device = target, ratio, target.device
        length, self.width = CompressorState.ring_shape(ratio, head_dim, speculative_tokens)
        self.rings = torch.full((5, 2, length, self.width), torch.nan, device=device)
        self.entries = torch.zeros(3, self.ENTRIES, head_dim, device=device)
        self.tokens = [torch.empty(0, 2, self.width) for _ in range(3)]
        self.norm = RMSNorm(torch.rand(head_dim) + 0.5)

    def step(self, counts):
        """`counts` has so many new tokens for each sequence. A token of padding follows each."""
        rows, new = [], []
        for sequence, count in counts.items():
            first = len(self.tokens[sequence])
            for end in range(first + 1, first + count + 1):
                rows.append([end, sequence, sequence * self.ENTRIES + (end - 1) // self.ratio])
            rows.append(random.choice([[0, sequence, 0], [self.ratio, -1, 0]]))
            new.append(torch.randn(count + 1, 2, self.width) * 2)
            self.tokens[sequence] = torch.cat([self.tokens[sequence], new[-1][:count]])
        device = self.target.device
        ends, state_slots, slots = torch.tensor(rows, dtype=torch.int32, device=device).T
        mqa.compress(
            self.entries.flatten(0, 1), *torch.cat(new).to(device).unbind(1), DeviceSlots(slots),
            ratio=self.ratio, state=CompressorState(*self.rings[1:4].unbind(1)),
            state_slots=state_slots, rotation=Rotation(ends, FREQUENCIES.to(device), offset=-1),
            norm=RMSNorm(self.norm.weight.to(device)), backend=self.target.backend,
        )  # fmt: skip

    def cut(self, sequence, count):
        self.tokens[sequence] = self.tokens[sequence][: len(self.tokens[sequence]) - count]

    def check(self):
        for entries, tokens in zip(self.entries, self.tokens, strict=True):
            rotation = Rotation(torch.arange(len(tokens)), FREQUENCIES)
            expected = mqa.reference_compress(
                *tokens.unbind(1), ratio=self.ratio, rotation=rotation, norm=self.norm
            )
            assert_close(entries[: len(expected)], expected)
        assert self.rings[[0, 4]].isnan().all()


@pytest.mark.parametrize("speculative_tokens", [0, 3, 10])
def test_any_mix_of_prefill_decode_and_rollback_gives_the_whole_sequences_entries(
    target, speculative_tokens
):
    random.seed(speculative_tokens)
    for _ in range(1 if target.interpreted else 6):
        batch = Sequences(target, 4, 128, speculative_tokens)
        for _ in range(3):
            counts = {s: random.choice([1, 1, 2, 5, 19]) for s in random.sample(range(3), 2)}
            batch.step(counts)
            for sequence, count in counts.items():
                batch.cut(sequence, min(count - 1, random.choice([0, speculative_tokens])))
        batch.step({0: 4, 1: 4, 2: 4})
        batch.check()


@pytest.mark.parametrize(("ratio", "head_dim"), [(4, 512), (128, 128)])
def test_the_deepest_cut_after_a_long_step_loses_nothing(target, ratio, head_dim):
    """The next token completes an entry, and so needs the oldest row that the rings must keep."""
    batch = Sequences(target, ratio, head_dim, speculative_tokens=3)
    batch.step({1: (4 if ratio == 4 else 1) * ratio + 2})
    batch.cut(1, 3)
    batch.step({1: 1})
    batch.check()


def test_a_sequence_resumes_in_a_fresh_state_slot_from_four_tokens(target):
    kv, gates = torch.randn(2, 16, 256).to(target.device)
    step = small_step(target.device, kv=kv[8:], gates=gates[8:], slots=[-1] * 7 + [0])
    every = Rotation(torch.arange(16, device=target.device), step["rotation"].frequencies)
    step["rotation"] = Rotation(every.positions[8:], every.frequencies)
    step["state_slots"] = every.positions[8:] * 0
    step["state"].kv.fill_(torch.nan)
    mqa.compress(**step, backend=target.backend)
    expected = mqa.reference_compress(kv, gates, ratio=4, rotation=every, norm=RMSNorm())
    assert_close(step["cache"][0], expected[3])


def test_entries_of_128_tokens_have_512_elements_too(target):
    if target.interpreted:
        pytest.skip("slow, and differs from 128 elements only in its grid")
    batch = Sequences(target, 128, 512, 0)
    for counts in ({0: 127, 2: 300}, {2: 83, 0: 1, 1: 128}, {2: 1}):
        batch.step(counts)
    batch.check()


def test_a_whole_v4_layer_is_transformers(target):
    g, device, backend = Golden("mla_v4_layer", target.device), target.device, target.backend
    tokens, angles = (
        torch.arange(len(g.kv), device=device),
        {"cos": g.cos_cache, "sin": g.sin_cache},
    )
    every, chosen = Rotation(tokens, **angles), Rotation(g.positions, **angles)
    layout = mqa.LatentLayout(format="float16_512", block_size=8)
    window, entries = (mqa.LatentCache.zeros(layout, 3, device) for _ in range(2))

    q = mqa.rotate(g.q.float(), chosen, norm=RMSNorm(), backend=backend).half()
    norm = RMSNorm(g.window_norm_weight)
    mqa.write_latent(window, g.window_kv, tokens, norm=norm, rotation=every, backend=backend)
    mqa.compress(
        entries, g.kv, g.gate, DeviceSlots(tokens // 4), ratio=4, ape=g.ape, rotation=every,
        state=CompressorState.zeros(1, 4, 512, device=device), state_slots=tokens * 0,
        norm=RMSNorm(g.norm_weight), backend=backend,
    )  # fmt: skip
    recent = (g.positions[:, None] - tokens[: g.window]).clamp(min=-1)
    output = mqa.attend_sparse(
        q,
        mqa.KeyList(window, recent),
        mqa.LatentScoring(softmax_scale=512**-0.5, sinks=g.attn_sink),
        extra_keys=mqa.KeyList(entries, g.topk),
        out=torch.empty_like(g.expected),
        backend="torch" if backend == "torch" else "triton",
    ).output
    mqa.rotate(output, chosen, inverse=True, out=output, backend=backend)
    assert_attention(output.flatten(0, 1), g.expected.flatten(0, 1))


def small_step(device="cpu", **change):
    tokens = torch.arange(4, device=device)
    return {
        "cache": torch.zeros(2, 128, device=device),
        "kv": torch.ones(4, 256, device=device),
        "gates": torch.ones(4, 256, device=device),
        "slots": [-1, -1, -1, 1],
        "ratio": 4,
        "state": CompressorState.zeros(2, 4, 128, device=device),
        "state_slots": tokens * 0,
        "rotation": Rotation(tokens, FREQUENCIES.to(device)),
        "norm": RMSNorm(),
        **change,
    }


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_kernel_touches_nothing_outside_its_tensors(triton_target):
    device, far = triton_target.device, 2**63 - 1
    entries, rings = torch.zeros(4, 128, device=device), torch.zeros(2, 4, 8, 256, device=device)
    for positions, state_slots, slots in torch.tensor(
        [
            [[3, 3, 3, 3], [2, -2, 2**32, -far], [0, 0, 0, 0]],
            [[3, far, -far, 3], [0, 1, 1, 0], [2, -2, 0, 2**32]],
            [[far, 2, 1, 0], [0, 0, 0, 0], [1, 0, 0, 0]],
        ],
        device=device,
    ):
        step = small_step(device, cache=entries[1:3], slots=DeviceSlots(slots))
        step["rotation"] = Rotation(positions, **tables(1, device=device))
        step |= {"state": CompressorState(*rings[:, 1:3]), "state_slots": state_slots}
        mqa.compress(**step, backend="triton")
    assert entries.any(dim=1).tolist() == [False, False, True, False]
    assert not rings[:, [0, 3]].any()


def test_a_models_parameters_are_taken_as_they_are(target):
    ape, weight = (torch.randn(shape).to(target.device) for shape in ((4, 256), (128,)))
    plain, step = (
        small_step(target.device, ape=kind(ape), norm=RMSNorm(kind(weight)))
        for kind in (torch.clone, torch.nn.Parameter)
    )
    for each in (plain, step):
        mqa.compress(**each, backend=target.backend)
    assert torch.equal(step["cache"], plain["cache"])
    assert not any(part.requires_grad for part in (step["cache"], *step["state"]))


def test_no_tokens_are_no_error(target):
    step = small_step(target.device, slots=[])
    step |= {name: step[name][:0] for name in ("kv", "gates", "state_slots")}
    step["rotation"] = Rotation(step["state_slots"], FREQUENCIES.to(target.device))
    mqa.compress(**step, backend=target.backend)
    assert not step["cache"].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ratio": 8}, "ratio is 8; it must be one of 4, 128"),
        ({"norm": None}, "the type of norm is NoneType; it must be RMSNorm"),
        ({"state_slots": [0] * 4}, "state_slots is a list; it must be a tensor"),
        ({"state": tuple(torch.zeros(2, 1, 8, 256))}, "the type of state is tuple"),
        ({"cache": torch.zeros(())}, r"cache has shape \[\]; it must be \[slots, head_dim\]"),
        ({"ratio": 4.0}, "ratio is 4.0"),
        ({"cache": mqa.LatentCache.zeros(mqa.LatentLayout(), 1)}, "head_dim is 576"),
        ({"kv": torch.ones(4, 128)}, r"kv has shape \[4, 128\]; it must be \[4, 256\]"),
        ({"ape": torch.ones(8, 256)}, r"ape has shape \[8, 256\]; it must be \[4, 256\]"),
        ({"slots": DeviceSlots(torch.tensor([0, 0, 0, 2]))}, r"slots\[3\] is 2"),
        ({"state": CompressorState(*torch.zeros(2, 1, 7, 256))}, "the length of state.kv is 7"),
        (
            {"state": CompressorState(*torch.zeros(256).expand(2, 1, 8, 256))},
            "state.kv has strides",
        ),
        (
            {"state": CompressorState(*torch.zeros(1, 8, 256).expand(2, -1, -1, -1))},
            "state.kv and state.gates are the same memory",
        ),
        ({"state_slots": torch.tensor([0, 0, 0, 2])}, r"state_slots\[3\] is 2; .* from -1 to 1"),
        ({"state_slots": torch.tensor([0, 0, 1, 0])}, "state_slots holds 0 in several places"),
        (
            {"rotation": Rotation(torch.tensor([0, 1, 2, 7]), FREQUENCIES)},
            r"positions\[3\] is 7; it must follow the 2 of the same sequence",
        ),
        ({"rotation": Rotation(torch.arange(4, 8), **tables(4))}, r"positions\[3\] is 7; .* to 6"),
        ({"key_scales": "exact"}, "key_scales without an index cache is 'exact'"),
    ],
)
def test_a_bad_step_is_refused_whole(change, message):
    step = small_step(**change)
    with pytest.raises(InvalidArgument, match=message):
        mqa.compress(**step)
    cache = step["cache"]
    assert not any(part.any() for part in (*step["state"], cache.data))
