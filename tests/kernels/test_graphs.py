import gc
from unittest import mock

import pytest
import torch

from mqa_kernels.graphs import capturing


def make_garbage():
    """Enough to start the collector, several times over."""
    return [[] for _ in range(100_000)]


def test_nothing_is_collected_in_a_capture_even_one_that_fails(monkeypatch):
    for name in ("CUDAGraph", "stream"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    torch.cuda.stream.return_value.__exit__.return_value = False
    collections = []

    def fail():
        with capturing(mock.Mock()):
            collections.append(gc.get_stats())
            make_garbage()
            collections.append(gc.get_stats())
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert collections[0] == collections[1]
    assert gc.isenabled()
    torch.cuda.CUDAGraph.return_value.capture_end.assert_called_once()


@pytest.mark.gpu
def test_an_old_graph_in_the_garbage_does_not_break_a_capture():
    count, stream = torch.zeros(1, device="cuda"), torch.cuda.Stream()
    with capturing(stream) as old:
        count += 1
    cycle = [old]
    cycle.append(cycle)
    with capturing(stream) as graph:
        del old, cycle
        make_garbage()
        count += 2
    graph.replay()
    assert count.item() == 2
