"""A replay makes the launches that the call itself would, on other tensors of the same shapes."""

import threading
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import mqa_kernels as mqa
from mqa_kernels import operators
from mqa_kernels.recording import Recording, note_launch, record, stop_recording
from tests.support import FN, random_index_cache


def test_pointers_follow_their_own_argument_even_if_two_share_memory(monkeypatch):
    launches, freed = [], []
    monkeypatch.setattr("mqa_kernels.recording._allocate", lambda size, stream: 2**20 * stream)
    monkeypatch.setattr("mqa_kernels.recording._free", freed.append)
    binary = SimpleNamespace(function=0, packed_metadata=0, run=lambda *x: launches.append(x))
    first, second = torch.zeros(2, 8)

    def call():
        scratch = [first.new_empty(3), torch.empty(2, 5)]
        note_launch(binary, 7, (first[2:], (second.view(torch.uint8)[5:], None, 0.5), "constant"))
        note_launch(binary, 1, (scratch[0], scratch[1][1], first[:0]))

    record(call, [first, second]).replay([4096, 1024], stream=3)
    assert [launch[:4] for launch in launches] == [(7, 1, 1, 3), (1, 1, 1, 3)]
    assert launches[0][9:] == (4096 + 8, (1024 + 5, None, 0.5), "constant")
    assert launches[1][9:] == (3 << 20, (3 << 20) + 256 + 20, 0)
    assert freed == [3 << 20]


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.zero_(),
        lambda x: x + 1,
        lambda x: x.T.contiguous(),
        lambda x: x.T.reshape(-1),
        lambda x: x[0, 0].item(),
        lambda x: x.tolist() and torch.zeros(1),
        lambda _: note_launch(None, 1, [STRANGER]),
        lambda _: note_launch(None, 1, [SimpleNamespace(block_shape=[1])]),
        lambda _: stop_recording(),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_that_does_anything_else_is_not_replayed(step, mode):
    with mode():
        tensor = torch.zeros(2, 3)
        assert record(lambda: step(tensor), [tensor]) is None
        assert record(lambda: tensor.T.reshape(3, 2)[1:].to(torch.float32), [tensor]) is not None


STRANGER = torch.zeros(1)


def test_two_threads_that_record_leave_no_dispatch_mode_behind():
    """While PyTorch believes that one is active, `torch.compile` compiles nothing."""
    entered, first_is_done = threading.Event(), threading.Event()

    def second():
        entered.set()
        first_is_done.wait(10)

    def first():
        thread.start()
        entered.wait(0.2)

    thread = threading.Thread(target=record, args=(second, [STRANGER]))
    record(first, [STRANGER])
    first_is_done.set()
    thread.join()
    assert entered.is_set()
    assert not is_in_torch_dispatch_mode()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_select_is_replayed_on_new_tensors_and_streams(monkeypatch, mode):
    monkeypatch.setattr(operators, "_recordings", recordings := {})
    kept = []
    for _ in range(5):
        with mode(), torch.cuda.stream(torch.cuda.Stream()):
            cache, tables = random_index_cache(mqa.IndexLayout(), [300, 70], "cuda")
            rows = mqa.Rows.decode(tables, [300, 70])
            q, weights = torch.randn(2, 64, 128).to(FN).cuda(), torch.randn(2, 64).cuda()
            plan = mqa.plan_select(cache, rows, heads=64, k=50)
            plain = mqa.select(q, weights, cache, plan, between_groups=lambda: None)
            assert torch.equal(mqa.select(q, weights, cache, plan).indices, plain.indices)
            kept.append((cache, q, weights, plan))
    replayed = {
        key[0].__name__ for key, found in recordings.items() if isinstance(found, Recording)
    }
    assert replayed >= {"_plan_uploaded", "_select"}
