"""After warming, no latent call of the warmed shapes compiles a kernel or checks one."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from mqa_client import CallShape, Client
from mqa_kernels.conformance.results import CheckResult
from mqa_server.operations.indexer import count_nans
from mqa_server.operations.latent import select_attend
from tests.service.support import metric

# No other test has this many heads, so none can have compiled these kernels already.
HEADS, INDEX_HEADS = 22, 10
POOL = {"layers": 2, "num_blocks": 17, "block_size": 16}
BATCHES = [
    # Each sequence's rows, the table's width, k and the split.
    ([1], 1, 1, None),
    ([1] * 3, 15, 16, 1),
    ([2] * 2, 16, 200, 3),
    ([17, 0, 1], 2, 7, None),
]
NO_NANS = {"nan_counts": np.zeros(0, int)}
CONFIG = f"""version = 1
[[index_caches]]
name = "index"
layers = 2
num_blocks = 17
block_size = 16
warm = [{{heads = {INDEX_HEADS}}}]
[[latent_caches]]
name = "latent"
layers = 2
num_blocks = 17
block_size = 16
format = "fp8_656"
warm = [{{heads = {HEADS}}}]
"""


@dataclass
class Place:
    device: str
    launched: set

    def work_done(self, server):
        names = "mqa_kernel_compiles_total", "mqa_backend_checks_total"
        return {(name, metric(server, name)) for name in names} | self.launched


def specialised(value, in_tuple=False):
    """What Triton would compile anew for. It leaves annotated integers alone."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if isinstance(value, tuple):
        return tuple(specialised(part, True) for part in value)
    if type(value) is int and in_tuple:
        return value == 1, value % 16 == 0
    return type(value) if isinstance(value, int | float) else value


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.interpreter),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def place(request, monkeypatch):
    """The interpreter compiles nothing, so its launches are told apart as a compiler would.

    It is slow at these sizes, so kernels that compute results are noted and not run.
    """
    launched = set()
    if request.param == "cpu":
        from triton.runtime.interpreter import InterpretedFunction

        run = InterpretedFunction.run

        def noting(kernel, *args, grid, **options):
            unaligned = kernel.kwargs.get("do_not_specialize_on_alignment") or ()
            kinds = (
                getattr(value, "dtype", None) if name in unaligned else specialised(value)
                for name, value in zip(kernel.arg_names, args, strict=True)
            )
            launched.add((kernel.fn.__name__, *kinds, *options.items()))
            if ".planning." in kernel.fn.__module__:  # Only their results decide a launch.
                run(kernel, *args, grid=grid, **options)

        monkeypatch.setattr(InterpretedFunction, "run", noting)
        monkeypatch.setattr("mqa_server.engine.backends.run_check", lambda *_: CheckResult())
        monkeypatch.setattr(select_attend, "count_nans", lambda x: count_nans(x | NO_NANS))
        monkeypatch.setattr("mqa_kernels.launch._compiled_idle", set())
    return Place(request.param, launched)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def make_every_call(latent, index, dtype=torch.bfloat16, **options):
    for number, (counts, width, k, split_kv) in enumerate(BATCHES):
        rows = sum(counts)
        batch = {"block_tables": [range(width)] * len(counts), "slots": range(rows)}
        batch["context_lens"] = [16 * width - number] * len(counts)
        if len(set(counts)) > 1:
            batch["cu_seqlens_q"] = np.cumsum([0, *counts])
        call = {"layer": number % 2, "softmax_scale": 1 / (1 + number), "split_kv": split_kv}
        call |= {"q": randn(rows, HEADS, 576, dtype=dtype), **options}
        choice = {"index_q": randn(rows, INDEX_HEADS, 128), "k": k}
        choice |= {"weights": torch.rand(rows, INDEX_HEADS), "index_keys": randn(rows, 128)}
        keys = randn(rows, 576, dtype=dtype)
        with latent.step(**batch) as step:
            step.attend(**call, keys=keys, window=k if number % 2 else None)
            step.select_attend(index, **call, **choice, keys=keys, return_indices=number == 1)
            step.attend(**call, reuse_top_k=k, return_lse=True)
            step.attend(**call, indices=np.full((rows, k), -1, [np.int32, np.int64][number % 2]))


def test_declared_caches_are_warm_when_the_port_opens(serve, place, tmp_path):
    (path := tmp_path / "caches.toml").write_text(CONFIG)
    with (
        serve(place.device, backend="triton", config_file=path) as server,
        Client(server.address) as client,
    ):
        warm = place.work_done(server)
        assert metric(server, "mqa_backend_checks_total") == 5  # Two writes, and three kernels.
        assert place.launched or metric(server, "mqa_kernel_compiles_total")
        make_every_call(client.latent_cache("latent"), client.index_cache("index"))
        assert not place.work_done(server) - warm


def test_a_cache_is_warmed_on_request_and_keeps_its_bytes(serve, place):
    with serve(place.device, backend="triton") as server, Client(server.address) as client:
        index = client.create_index_cache("index", **POOL, warm=[CallShape(heads=INDEX_HEADS)])
        latent = client.create_latent_cache("latent", **POOL, format="fp8_e4m3fn")
        latent.write(layer=0, keys=randn(32, 576), slots=range(32))
        before, cold = latent.export_blocks(layer=0, block_ids=range(17)), place.work_done(server)
        latent.warm([CallShape(heads=HEADS, q_dtype="float16", tokens_dtype="float16", sinks=True)])
        warm = place.work_done(server)
        assert warm != cold
        np.testing.assert_array_equal(latent.export_blocks(layer=0, block_ids=range(17)), before)
        options = {"sinks": torch.rand(HEADS), "q_descale": 2.0, "kv_descale": 0.5}
        make_every_call(latent, index, torch.float16, **options)
        assert not place.work_done(server) - warm
