"""The indexer example, run small, against float arithmetic."""

import numpy as np
import pytest

from examples.indexer_loop import Workload, allocate_blocks, main, recall, run, schedule

K = 32
CHUNK = 100


@pytest.fixture(scope="module")
def work():
    # Decoding takes the first sequence into a new block, and the second past K.
    return Workload([254, 30, 150], decode_steps=4, layers=2)


def exact_top_k(work):
    """Every token's top K, from the unquantised inputs."""
    visible = np.tril(work.sequences[:, None] == work.sequences)
    scores = np.einsum("lrhd,lnd->lrhn", work.q, work.keys, optimize=True).clip(min=0)
    logits = np.where(visible, np.einsum("lrh,lrhn->lrn", work.weights, scores), -np.inf)
    best = np.argsort(-logits)[..., :K]
    return np.where(np.take_along_axis(logits, best, -1) > -np.inf, work.positions[best], -1)


def test_the_schedule_is_ragged_and_gives_each_token_one_slot(work):
    steps = list(schedule(work, allocate_blocks(work.lens), CHUNK))
    rows = [np.diff(step.cu_seqlens_q).tolist() for step in steps]
    assert rows == [[100], [100], [54, 30, 16], [100], [34], *[[1, 1, 1]] * 4]
    assert sorted(np.concatenate([step.tokens for step in steps])) == list(range(work.lens.sum()))
    assert len({slot for step in steps for slot in step.slots}) == work.lens.sum()


def test_each_token_selects_ascending_positions_from_its_own_past(client, work):
    filled = np.arange(K) <= work.positions[:, None]
    for indices in run(client, work, k=K, chunk=CHUNK).values():
        assert ((indices >= 0) == filled).all()
        assert (indices <= work.positions[:, None]).all()
        assert (np.diff(indices)[:, filled[:, 1:]] > 0).all()


@pytest.mark.parametrize("decoded", [False, True], ids=["prefill", "decode"])
def test_both_formats_find_the_exact_top_k_and_fp8_finds_more(client, work, decoded):
    selected, exact = run(client, work, k=K, chunk=CHUNK), exact_top_k(work)
    # Chance would find at most a quarter in these rows.
    tokens = (work.decoded == decoded) & (work.positions >= 4 * K)
    fp8, fp4 = (recall(selected[format], exact)[:, tokens] for format in ("fp8_e4m3fn", "mxfp4"))
    assert fp8.mean() > 0.95
    assert fp8.min() > 0.8
    assert 0.8 < fp4.mean() < fp8.mean()
    assert fp4.min() > 0.6


def test_the_chunk_size_does_not_change_the_selection(client, work):
    chunked, whole = (run(client, work, k=K, chunk=chunk) for chunk in (CHUNK, 1000))
    np.testing.assert_equal(chunked, whole)


def test_recall_ignores_padding():
    found = np.array([[1, 2, 5, 9], [0, 3, -1, -1]])
    wanted = np.array([[2, 3, 5, 9], [0, 1, -1, -1]])
    assert recall(found, wanted).tolist() == [0.75, 0.5]


def test_the_command_reports_rows_longer_than_k_and_frees_its_caches(server, client, capsys):
    main(f"--address {server.address} --prompts 100 20 --steps 3 --layers 2 --k {K}".split())
    output = capsys.readouterr().out
    rows = dict(line.split()[:2] for line in output.splitlines() if "%" in line)
    assert rows == {"prefill": str(2 * (100 - K)), "decode": str(2 * 3)}
    assert "synthetic" in output
    assert client.list_caches() == []
