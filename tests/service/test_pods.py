"""Three server processes against one server that holds everything."""

import re
from contextlib import ExitStack
from itertools import count

import numpy as np
import pytest
import torch

from benchmarks.processes import ServerProcess
from mqa_client import (
    Client,
    ContextSplit,
    InvalidArgument,
    Unavailable,
    merge_attention,
    merge_top_k,
    place_sequence,
)
from tests.service.support import index_call
from tests.support import ROOT, assert_attention

pytestmark = pytest.mark.xdist_group("pods")  # One worker starts the three servers for all.

LENS = np.array([200, 0, 5, 131])
BLOCK, BLOCKS_EACH, HEADS = 16, 13, 8
TABLES = np.arange(len(LENS) * BLOCKS_EACH)[::-1].reshape(len(LENS), -1)
WHOLE = ContextSplit([0])
SPLITS = {
    "ranges": ContextSplit([0, 64, 130]),
    "ranges by sequence": ContextSplit([[0, 7, 198], [0, 0, 0], [0, 0, 3], [0, 100, 100]]),
    "blocks": ContextSplit.round_robin(parts=3, block_size=BLOCK),
    "tokens": ContextSplit.round_robin(parts=3, block_size=1),
}
ROW_ENDS = {"decode": LENS, "causal rows": LENS[:, None] + np.arange(-5, 1)}
NAMES = (f"cache-{n}" for n in count())

every_split = pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
every_batch = pytest.mark.parametrize("ends", ROW_ENDS.values(), ids=ROW_ENDS)


def start_pod():
    return ServerProcess("--device", "cpu", env={"OMP_NUM_THREADS": "1"})


@pytest.fixture(scope="module")
def processes():
    with start_pod() as first, start_pod() as second, start_pod() as third:
        yield first, second, third


@pytest.fixture(scope="module")
def pods(processes):
    with ExitStack() as stack:
        yield [stack.enter_context(Client(process.address)) for process in processes]


@pytest.fixture(scope="module")
def alone(serve):
    with serve() as server, Client(server.address) as client:
        yield client


@pytest.fixture(autouse=True)
def _delete_caches(pods, alone):
    yield
    for client in (*pods, alone):
        for cache in client.list_caches():
            client.delete_cache(cache.name)


def random_tokens(*shape):
    return torch.randn(len(LENS), LENS.max(), *shape).numpy()


class Shard:
    """One part of every sequence, in a new cache on one server."""

    def __init__(self, client, split, part, keys, values=None, *, is_latent=False, **spec):
        self.split, self.part = split, part
        spec |= {"layers": 1, "num_blocks": TABLES.size, "block_size": BLOCK}
        local = split.to_part(part, np.tile(np.arange(LENS.max()), (len(LENS), 1)))
        own = local >= 0
        slots = (np.take_along_axis(TABLES, local // BLOCK, axis=1) * BLOCK + local % BLOCK)[own]
        if values is None:
            create = client.create_latent_cache if is_latent else client.create_index_cache
            self.cache = create(next(NAMES), **spec)
            self.cache.write(layer=0, keys=keys[own], slots=slots)
        else:
            self.cache = client.create_kv_cache(next(NAMES), kv_heads=2, head_dim=64, **spec)
            self.cache.write(layer=0, keys=keys[own], values=values[own], slots=slots)

    def batch(self, ends):
        lens = self.split.part_lens(self.part, ends)
        return {"layer": 0, "block_tables": TABLES, "context_lens": lens}

    def select(self, ends=LENS, **query):
        return self.cache.select(**self.batch(ends), **query, return_scores=True)

    def attend(self, ends=LENS, **query):
        return self.cache.attend(**self.batch(ends), **query, return_lse=True)


def spread(clients, split, *tokens, **spec):
    return [Shard(client, split, part, *tokens, **spec) for part, client in enumerate(clients)]


def index_query(rows, k):
    return {"q": torch.randn(rows, HEADS, 128), "weights": torch.randn(rows, HEADS), "k": k}


def assert_same_top_k(actual, expected):
    np.testing.assert_array_equal(actual.indices, expected.indices, strict=True)
    np.testing.assert_array_equal(actual.scores, expected.scores, strict=True)
    assert actual.nan_count == expected.nan_count


def assert_same_attention(actual, expected):
    assert actual.output.dtype == expected.output.dtype
    assert_attention(actual.output, expected.output)
    np.testing.assert_allclose(actual.lse, expected.lse, rtol=1e-5, atol=1e-4)


@every_split
@every_batch
@pytest.mark.parametrize("format", ["fp8_e4m3fn", "mxfp4"])
def test_top_k_equals_one_servers(pods, alone, split, ends, format):
    keys = random_tokens(128)
    shards = spread(pods, split, keys, format=format)
    whole = Shard(alone, WHOLE, 0, keys, format=format)
    for k in (1, 24, 150):
        query = index_query(ends.size, k)
        merged = merge_top_k([shard.select(ends, **query) for shard in shards], split)
        assert_same_top_k(merged, whole.select(ends, **query))


@every_split
def test_ties_nans_and_infinities_are_chosen_as_by_one_server(pods, alone, split):
    keys = np.zeros_like(random_tokens(128))
    keys[..., 0] = np.random.default_rng(0).choice([0, 1, 2, 2.0**100, np.nan], keys.shape[:2])
    shards, whole = spread(pods, split, keys), Shard(alone, WHOLE, 0, keys)
    call = index_call(len(LENS))
    for weight, k, overflow in [(2.0**60, 60, np.inf), (-(2.0**60), 150, -np.inf)]:
        query = {"q": call["q"], "weights": call["weights"] * weight, "k": k}
        merged = merge_top_k([shard.select(**query) for shard in shards], split)
        assert_same_top_k(merged, whole.select(**query))
        assert merged.nan_count > 0
        assert overflow in merged.scores[merged.indices >= 0]


@every_split
def test_row_ranges_split(pods, alone, split):
    keys, query = random_tokens(128), index_query(len(LENS), 24)

    def select(shard):
        starts, ends = (shard.split.part_lens(shard.part, x) for x in (LENS // 3, LENS))
        rows = {"row_sequences": range(len(LENS)), "row_starts": starts, "row_ends": ends}
        return shard.cache.select(layer=0, block_tables=TABLES, **rows, **query, return_scores=True)

    merged = merge_top_k(map(select, spread(pods, split, keys)), split)
    assert_same_top_k(merged, select(Shard(alone, WHOLE, 0, keys)))


@every_split
@every_batch
@pytest.mark.parametrize(
    ("stored", "q_dtype", "options"),
    [
        ("bfloat16", torch.bfloat16, {}),
        ("float16", torch.float16, {"softcap": 2.0}),
        ("bfloat16", torch.float32, {"softmax_scale": 10.0}),
        ("fp8_e4m3fn", torch.float8_e4m3fn, {"v_descale": 0.5}),
    ],
    ids=["bfloat16", "float16 capped", "float32 with a large lse", "fp8"],
)
def test_attention_equals_one_servers(pods, alone, split, ends, stored, q_dtype, options):
    tokens = random_tokens(2, 64), random_tokens(2, 64)
    shards = spread(pods, split, *tokens, dtype=stored)
    whole = Shard(alone, WHOLE, 0, *tokens, dtype=stored)
    query = {"q": torch.randn(ends.size, HEADS, 64).to(q_dtype), **options}
    results = [shard.attend(ends, **query) for shard in shards]
    for sinks in (None, torch.randn(HEADS) + 4):
        merged = merge_attention(results, split, sinks=sinks)
        assert_same_attention(merged, whole.attend(ends, **query, sinks=sinks))


def latent_query(rows):
    return {"q": torch.randn(rows, HEADS, 576).bfloat16(), "softmax_scale": 0.05}


@every_split
@every_batch
@pytest.mark.parametrize("format", ["bfloat16", "fp8_656"])
def test_dense_and_sparse_latent_attention_equal_one_servers(pods, alone, split, ends, format):
    keys, index_keys, spec = random_tokens(576), random_tokens(128), {"format": format}
    shards, index_shards = (
        spread(pods, split, keys, is_latent=True, **spec),
        spread(pods, split, index_keys),
    )
    whole = Shard(alone, WHOLE, 0, keys, is_latent=True, **spec)
    index = Shard(alone, WHOLE, 0, index_keys).cache
    query, choice = latent_query(ends.size), index_query(ends.size, 24)

    dense = [shard.attend(ends, **query) for shard in shards]
    chosen = merge_top_k([shard.select(ends, **choice) for shard in index_shards], split).indices
    sparse = [x.attend(ends, **query, indices=split.to_part(x.part, chosen)) for x in shards]

    layer = {"index_q": choice.pop("q"), **choice, **query, **whole.batch(ends)}
    for sinks in (None, torch.randn(HEADS) + 4):
        expected = whole.attend(ends, **query, sinks=sinks)
        assert_same_attention(merge_attention(dense, split, sinks=sinks), expected)
        expected = whole.cache.select_attend(
            index, **layer, sinks=sinks, return_lse=True, return_indices=True
        )
        np.testing.assert_array_equal(chosen, expected.indices)
        assert_same_attention(merge_attention(sparse, split, sinks=sinks), expected)


def test_parts_that_each_made_their_own_selection_do_not_merge(pods):
    split, choice = SPLITS["blocks"], index_query(len(LENS), 24)
    layer = {"index_q": choice.pop("q"), **choice, **latent_query(len(LENS)), "return_lse": True}
    shards = spread(pods, split, random_tokens(576), is_latent=True)
    results = [
        shard.cache.select_attend(index.cache, **layer, **shard.batch(LENS))
        for shard, index in zip(shards, spread(pods, split, random_tokens(128)), strict=True)
    ]
    with pytest.raises(InvalidArgument, match=r"results\[0\] .* its own part's keys"):
        merge_attention(results, split)


def test_merged_results_merge_again(pods, alone):
    split, inner, outer = (ContextSplit(starts) for starts in ([0, 64, 130], [0, 64], [0, 130]))
    keys, query = random_tokens(128), index_query(len(LENS), 24)
    *early, last = (shard.select(**query) for shard in spread(pods, split, keys))
    merged = merge_top_k([merge_top_k(early, inner), last], outer)
    assert_same_top_k(merged, Shard(alone, WHOLE, 0, keys).select(**query))

    tokens = random_tokens(2, 64), random_tokens(2, 64)
    q, sinks = torch.randn(len(LENS), HEADS, 64).bfloat16(), torch.randn(HEADS) + 4
    *early, last = (shard.attend(q=q) for shard in spread(pods, split, *tokens))
    whole = Shard(alone, WHOLE, 0, *tokens).attend(q=q, sinks=sinks)
    for inner_sinks, outer_sinks in [(sinks, None), (None, sinks)]:
        first = merge_attention(early, inner, sinks=inner_sinks)
        assert_same_attention(merge_attention([first, last], outer, sinks=outer_sinks), whole)


def test_a_killed_pod_loses_only_its_own_keys(pods, alone):
    split = SPLITS["blocks"]
    contexts = {sequence: random_tokens(128) for sequence in range(9)}
    query = index_query(len(LENS), 24)
    answers = {n: Shard(alone, WHOLE, 0, keys).select(**query) for n, keys in contexts.items()}
    tokens, q = (random_tokens(2, 64), random_tokens(2, 64)), torch.randn(len(LENS), HEADS, 64)

    with start_pod() as victim, Client(victim.address, retries=0, timeout=20) as doomed:
        clients = {"mqa-0": pods[0], "mqa-1": pods[1], "mqa-2": doomed}
        homes = {n: place_sequence(n, clients) for n in contexts}
        placed = {n: Shard(clients[homes[n]], WHOLE, 0, keys) for n, keys in contexts.items()}
        index_shards = spread(clients.values(), split, contexts[0])
        kv_shards = spread(clients.values(), split, *tokens)
        assert set(homes.values()) == set(clients)

        victim.kill()
        victim.wait()
        del clients["mqa-2"]

        for n, home in homes.items():
            if home == "mqa-2":
                with pytest.raises(Unavailable):
                    placed[n].select(**query)
                placed[n] = Shard(clients[place_sequence(n, clients)], WHOLE, 0, contexts[n])
            else:
                assert place_sequence(n, clients) == home
            assert_same_top_k(placed[n].select(**query), answers[n])

        with pytest.raises(Unavailable):
            merge_attention((shard.attend(q=q) for shard in kv_shards), split)

    chosen = [shard.select(**query) for shard in index_shards[:2]]
    attended = [shard.attend(q=q) for shard in kv_shards[:2]]
    for merge, survivors in [(merge_top_k, chosen), (merge_attention, attended)]:
        with pytest.raises(InvalidArgument, match="one for each part"):
            merge(survivors, split)

    chosen.append(Shard(pods[0], split, 2, contexts[0]).select(**query))
    attended.append(Shard(pods[1], split, 2, *tokens).attend(q=q))
    assert_same_top_k(merge_top_k(chosen, split), answers[0])
    whole = Shard(alone, WHOLE, 0, *tokens).attend(q=q)
    assert_same_attention(merge_attention(attended, split), whole)


def test_the_python_in_the_manual_runs(processes):
    page = (ROOT / "docs/pods.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    for port, process in enumerate(processes, 50051):
        code = code.replace(f"localhost:{port}", process.address)
    assert "localhost" not in code
    names = {}
    exec(code, names)
    for client in names["clients"].values():
        client.close()
