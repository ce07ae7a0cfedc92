"""Graph replay on a CPU: a replay runs what a GPU would have captured, over the same buffers.

The copy kernels run in Triton's interpreter, and the rest in the torch back end.
"""

from contextlib import contextmanager
from functools import cached_property
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from mqa_kernels.conformance.compare import EXACT
from mqa_server.engine import engine, graphs, job, workspace
from mqa_server.operations import kernel_call


@contextmanager
def server_with_graphs(serve, **settings):
    engines, make = [], engine.Engine.__init__
    control = cached_property(lambda _: torch.zeros(workspace.CONTROL_BYTES // 4).int())
    control.__set_name__(workspace.Workspace, "pinned_control")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine.Engine, "__init__", lambda *a: (engines.append(a[0]), make(*a))[1])
        patch.setattr(engine, "check_graph_replay", lambda _: EXACT)
        patch.setattr(graphs.Graphs, "_record", lambda _, body: SimpleNamespace(replay=body))
        patch.setattr(kernel_call, "may_pause", lambda _: False)
        patch.setattr(job, "UNCAPTURABLE", frozenset())
        patch.setattr(workspace.Workspace, "pinned_control", control)
        for name in ("pin", "unpin"):
            patch.setattr(workspace, name, Mock())
        for name in ("Stream", "Event", "default_stream", "synchronize"):
            patch.setattr(torch.cuda, name, Mock())
        with serve("cpu", **settings) as server:
            engines[0].start_graphs()
            assert engines[0].graph_replay == "on", engines[0].graph_failure
            yield server
