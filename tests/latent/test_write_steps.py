"""The writers in a row, compiled or captured."""

import pytest
import torch

from mqa_kernels.graphs import capturing
from tests.latent.writes import WriterStep


def assert_same(step, result, other):
    pairs = zip([result, *step.written()], [other(), *other.written()], strict=True)
    assert all(actual.any() and torch.equal(actual, expected) for actual, expected in pairs)


def test_a_step_compiles():
    step = WriterStep()
    compiled = torch.compile(step.__call__, backend="aot_eager", fullgraph=True)
    assert_same(step, compiled(), WriterStep())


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
