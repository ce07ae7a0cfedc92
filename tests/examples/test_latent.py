"""Small random DeepSeek and GLM models decode through the server as they do in transformers."""

import re
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pytest
import torch

from mqa_client import Client, LatentCache
from tests.support import ROOT

transformers = pytest.importorskip("transformers")

from examples.latent.__main__ import FORMATS, PROMPTS, STEPS, main  # noqa: E402
from examples.latent.comparison import compare  # noqa: E402
from examples.latent.random_models import CONFIGS, SCORE_STD, random_model  # noqa: E402

V3, V32, GLM, V4 = CONFIGS
SPARSE = [V32, GLM, V4]


def tolerance(significant_bits, roundings):
    """Rounding moves a value by a share δ, whose RMS is at most 2 ** -bits / √3.

    That moves the output by δ through the values, and by δ × SCORE_STD through the scores.
    The worst token may have half as much again.
    """
    return 1.5 * 2**-significant_bits * (roundings * (1 + SCORE_STD**2) / 3) ** 0.5


BFLOAT16 = tolerance(8, roundings=2)
"""1.1e-2. A GPU rounds the queries and the probabilities as well as the keys."""
FP8 = tolerance(4, roundings=1)
"""0.12"""


@pytest.fixture
def client(server, client):
    with Client(server.address, tensors="torch") as torch_client:
        yield torch_client
    assert client.list_caches() == []


def skip_without(name):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")


def run(client, name, lengths, steps, *, fp8=False, **changes):
    skip_without(name)
    model = random_model(name, **changes)
    prompts = [torch.randint(model.config.vocab_size, (length,)) for length in lengths]
    return compare(client, model, prompts, steps, FORMATS[name][fp8])


def assert_matches(found, limit):
    assert found.attention.max() < limit
    assert found.logits.max() < limit
    assert found.selections["wrong"] == 0
    assert found.selections["tie"] <= 0.05 * found.selections["same"]


@dataclass
class SpiedStep:
    """Records each call, and lets `fault` make those of decode steps."""

    step: object
    calls: list
    fault: object

    def __getattr__(self, method):
        def call(*index, **arguments):
            self.calls.append((method, arguments))
            if self.fault and len(arguments["q"]) == 1:
                return self.fault(self.step, method, *index, **arguments)
            return getattr(self.step, method)(*index, **arguments)

        return call


def spy(monkeypatch, fault=None):
    calls, open_step = [], LatentCache.step

    @contextmanager
    def spied_step(cache, **batch):
        with open_step(cache, **batch) as step:
            yield SpiedStep(step, calls, fault)

    monkeypatch.setattr(LatentCache, "step", spied_step)
    return calls


@pytest.mark.parametrize(
    ("name", "methods", "indexers"),
    [
        (V3, ["attend"] * 3, 0),
        (V32, ["select_attend"] * 3, 3),
        (GLM, ["select_attend", "attend", "select_attend"], 2),
        (V4, ["v4_attend"] * 3, 1),
    ],
    ids=list(CONFIGS),
)
def test_one_call_a_layer_matches_transformers(client, monkeypatch, name, methods, indexers):
    calls = spy(monkeypatch)
    found = run(client, name, PROMPTS, STEPS)
    assert_matches(found, BFLOAT16)

    # Three chunks of the longest prompt give its first token.
    rows = [96 + 96 + 12, 96 + 28 + 1, 60 + 1 + 1, 3, 3, 3, 3, 3, 2, 1]
    assert [(method, call["layer"], len(call["keys"])) for method, call in calls] == [
        (method, layer, count) for count in rows for layer, method in enumerate(methods)
    ]
    assert found.attention.shape == (3, sum(rows))
    assert found.selections.total() == indexers * sum(rows)


@pytest.mark.parametrize("name", [V32, V4])
def test_an_fp8_format_costs_no_more_than_its_rounding(client, name):
    found = run(client, name, (126, 15), 4, fp8=True)
    assert_matches(found, FP8)
    assert found.attention.min() > BFLOAT16 / 2


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (V3, {"q_lora_rank": None, "rope_interleave": False}),
        (V4, {"compress_ratios": [4, 0, 4], "sliding_window": 24, "index_topk": 4}),
        (V4, {"rms_norm_eps": 0.1}),
    ],
    ids=["no query latent, halved RoPE", "two layers of a ratio, a short window", "epsilon"],
)
def test_other_configs_match(client, name, changes):
    assert_matches(run(client, name, (30, 5), 4, **changes), BFLOAT16)


def wrong_scale(step, method, *index, **call):
    """6% too small, as `576 ** -0.5` is for V4. For V3 that default is much further off."""
    scale = call["softmax_scale"] * (512 / 576) ** 0.5
    return getattr(step, method)(*index, **call | {"softmax_scale": scale})


def one_key_too_few(step, method, *index, **call):
    for name in call.keys() & {"k", "reuse_top_k"}:
        call[name] -= 1
    if indexer := call.get("indexer"):
        call["indexer"] = replace(indexer, k=indexer.k - 1)
    result = getattr(step, method)(*index, **call)
    if not call.get("return_indices"):
        return result
    return replace(result, indices=torch.nn.functional.pad(result.indices, (0, 1), value=-1))


def positions_one_too_low(step, method, *index, **call):
    """Reports the right selection, but attends beside it. A decode call is safe to repeat."""
    result = getattr(step, method)(*index, **call)
    if not call.get("return_indices"):
        return result
    selecting = {
        "indexer",
        "index_layer",
        "index_q",
        "index_keys",
        "weights",
        "k",
        "return_indices",
    }
    call = {name: call[name] for name in call.keys() - selecting}
    attend = step.v4_attend if method == "v4_attend" else step.attend
    return replace(result, output=attend(**call, indices=result.indices - 1).output)


@pytest.mark.parametrize(
    ("name", "fault"),
    [(name, wrong_scale) for name in CONFIGS]
    + [(name, fault) for name in SPARSE for fault in (one_key_too_few, positions_one_too_low)],
)
def test_a_fault_in_decode_alone_fails_the_comparison(client, monkeypatch, name, fault):
    spy(monkeypatch, fault)
    prompt = 68 if name == V4 else 20  # More than k keys, or entries.
    found = run(client, name, [prompt], 5)
    assert max(found.attention[:, :prompt].max(), found.logits[:prompt].max()) < BFLOAT16
    assert found.attention[:, prompt:].max() > 3 * BFLOAT16
    assert found.logits[prompt:].max() > 2 * BFLOAT16
    assert (found.selections["wrong"] > 0) == (fault is one_key_too_few)


def test_what_the_server_cannot_honour_raises(client):
    rope = CONFIGS[V4]["rope_parameters"] | {"attention_factor": 1.25}
    with pytest.raises(NotImplementedError, match=r"attention_factor is 1\.25; it must be 1"):
        run(client, V4, [4], 1, rope_parameters=rope)


def test_the_program_prints_its_comparison(server, capsys):
    main(["--address", server.address, "--models", V3])
    name, format, attention, logits, *_ = capsys.readouterr().out.splitlines()[-1].split()
    assert (name, format) == (V3, "bfloat16")
    assert 0 < float(attention) < BFLOAT16
    assert 0 < float(logits) < BFLOAT16


def test_the_python_in_the_docs_runs(server):
    skip_without(V32)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/examples.md").read_text(), re.DOTALL)
    exec(code.replace("localhost:50051", server.address), names := {})
    assert [len(tokens) for tokens in names["tokens"]] == [8, 8]
