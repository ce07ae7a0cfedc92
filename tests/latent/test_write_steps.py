"""The writers in a row, compiled or captured."""

import pytest
import torch

from mqa_kernels import Device, operators
from mqa_kernels.graphs import capturing
from mqa_kernels.recording import note_launch, record
from tests.aiter.engines import CASES
from tests.latent.writes import WriterStep


def assert_same(step, result, other):
    pairs = zip([result, *step.written()], [other(), *other.written()], strict=True)
    assert all(actual.any() and torch.equal(actual, expected) for actual, expected in pairs)


def test_a_step_compiles():
    step = WriterStep()
    compiled = torch.compile(step.__call__, backend="aot_eager", fullgraph=True)
    assert_same(step, compiled(), WriterStep())


@pytest.mark.interpreter
def test_every_writer_can_be_replayed_without_its_python(monkeypatch):
    from mqa_kernels.latent import write_triton

    launches = {}

    def recorded(function, args, kwargs):
        args = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        recording = record(lambda: function(*args, **kwargs), tensors)
        launches.setdefault(function.__name__, set()).add(recording and len(recording.launches))

    step, cases = WriterStep(), [CASES[name]() for name in CASES if "latent_writes" in name]
    monkeypatch.setattr(Device, "backends", ("triton", "torch"))
    monkeypatch.setattr(operators, "_call", recorded)
    monkeypatch.setattr(write_triton, "launch", lambda *args: note_launch(None, 1, args[4:]))
    step()
    for case in cases:
        case.call(case.on("cpu"))
    assert launches.pop("_compress") == {2}
    assert list(launches.values()) == [{1}] * 5


@pytest.mark.gpu
def test_a_captured_step_follows_its_positions():
    step, eager = WriterStep("cuda"), WriterStep("cuda")
    assert_same(step, step(), eager)
    torch.cuda.synchronize()
    with capturing(torch.cuda.Stream()) as graph:
        result = step()
    for _ in range(3):  # By its third call, the eager step replays recorded launches.
        step.positions += 5
        eager.positions += 5
        graph.replay()
        assert_same(step, result, eager)
