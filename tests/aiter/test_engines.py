"""Every call that an engine makes, and the faults that their users have reported."""

from contextlib import contextmanager

import pytest
import torch

from mqa_kernels import Device, aiter, operators
from mqa_kernels.graphs import capturing
from mqa_kernels.recording import is_recording, record
from tests.aiter.engines import CASES
from tests.aiter.support import GPU, INTERPRETER, everywhere, ints, mla_pages
from tests.support import FN

INTERPRETED = [
    "vllm-attention_over_a_joint_cache-heads_first",
    "vllm-write_to_a_joint_cache-fp8_heads_first",
    "vllm-write_to_overlapping_views",
    "vllm-paged_decode_with_heads_folded_into_blocks",
    "vllm-paged_logits-block1024",
    "vllm-paged_logits_by_head",
    "vllm-top_k_decode-with_values",
    "vllm-deep_gemm_ragged-fp8",
    "sglang-extend_with_a_page_size_of_1",
    "sglang-index_write_with_padding_in_slot_0-shuffled",
    "sglang-deep_gemm_paged-verify",
    "atom-write_with_token_scales-not_asm",
    "atom-fp4_decode",
    "atom-fp4_ragged_decode",
    "atom-top_k_prefill",
    "atom-gather",
    "vllm_mla-decode-fp8",
    "vllm_mla-context_parallel_verify",
    "vllm_mla-verify_in_segments",
    "vllm_mla-flash_mla_dense-bf16",
    "vllm_mla-flash_mla_v4_decode",
    "sglang_mla-sparse_as_decode",
    "sglang_mla-flash_mla_prefill_in_base_2",
    "atom_mla-v4_decode-fp8",
]
"""One for each function, and for each unusual cache."""


def for_cases(names):
    marks = {"atom_mla-decode-page16": mla_pages}
    return pytest.mark.parametrize("name", [pytest.param(x, marks=marks.get(x, ())) for x in names])


every_case = for_cases(CASES)


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@every_case
def test_a_call_is_right_each_time(device, name):
    """From its third time, a call on a GPU replays its launches with other addresses."""
    cases = [CASES[name]() for _ in range(4)]
    tensors = [case.on(device) for case in cases]  # All at once, so that no address repeats.
    for case, own in zip(cases, tensors, strict=True):
        case.check(case.call(own))


@pytest.mark.parametrize("name", INTERPRETED)
@pytest.mark.parametrize("device", [INTERPRETER], indirect=True)
def test_a_call_is_right_in_the_interpreter(device, name):
    case = CASES[name]()
    case.check(case.call(case.on(device)))


@for_cases(name for name in CASES if "_mla-" in name)
@pytest.mark.parametrize("device", [INTERPRETER], indirect=True)
def test_a_latent_call_only_allocates_and_launches(device, monkeypatch, name):
    """Otherwise a GPU could not replay it, and might wait."""
    recordings = []

    def recording(function, args, kwargs):
        if is_recording():
            return function(*args, **kwargs)
        args = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        return recordings.append(record(lambda: function(*args, **kwargs), tensors))

    case = CASES[name]()
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None)
    monkeypatch.setattr(operators, "_call", recording)
    case.call(case.on(device))
    [found] = recordings
    assert found.launches


@every_case
@pytest.mark.parametrize("device", [GPU], indirect=True)
def test_a_call_never_waits_and_its_graph_follows_its_tensors(device, name):
    case = CASES[name]()
    tensors = case.on(device)
    case.call(tensors)  # Compiles.
    with never_waiting():
        for _ in range(2):
            case.call(tensors)
    torch.cuda.synchronize()
    with capturing(torch.cuda.Stream()) as graph:
        results = case.call(tensors)
    for _ in range(3):
        later = CASES[name]()
        for key, tensor in later.tensors.items():
            getattr(tensors, key).copy_(tensor)
        graph.replay()
        later.check(results)


@every_case
@pytest.mark.parametrize("device", [GPU], indirect=True)
def test_a_call_passes_the_waiting_check(device, monkeypatch, name):
    monkeypatch.setenv("MQA_KERNELS_CHECK", "1")
    for _ in range(3):
        case = CASES[name]()
        case.check(case.call(case.on(device)))


@everywhere
def test_expanded_descales_apply_once(device):
    k, v = (torch.full((2, 16, 2, 64), value, device=device).to(FN) for value in (1.0, 4.0))
    q, out = torch.zeros(2, 2, 8, 64, dtype=torch.bfloat16, device=device)
    descale = torch.tensor(0.5, device=device).expand(2, 2)
    aiter.unified_attention(
        q, k, v, out, ints([0, 1, 2], device), 1, ints([5, 16], device), 16, 0.125, True, (-1, -1),
        ints([[1], [0]], device), 0.0, None, descale, descale,
    )  # fmt: skip
    assert (out == 2.0).all()


@pytest.mark.parametrize(
    ("arguments", "splits"), [((1, 1), 8), ((64, 2), 4), ((100, 2), 3), ((600, 8, 4), 4)]
)
def test_the_recommended_splits_are_aiters(monkeypatch, arguments, splits):
    monkeypatch.setattr(Device, "of", lambda device: Device(device, "MI355X", "gfx950", 256))
    assert aiter.get_recommended_splits(*arguments) == splits
