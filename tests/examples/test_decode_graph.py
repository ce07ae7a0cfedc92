import pytest
import torch

import mqa_kernels as mqa
from examples.decode_graph import Engine, K, decode, fill_with_prompts
from tests.support import assert_attention


@pytest.mark.parametrize(
    ("device", "steps"), [("cpu", 8), pytest.param("cuda", 200, marks=pytest.mark.gpu)]
)
def test_one_graph_follows_sequences_that_grow_finish_and_arrive(device, steps):
    engine, changes = Engine(device), set()
    fill_with_prompts(engine)
    before = engine.lens.clone()
    for _ in decode(engine, steps):
        rows, live = mqa.Rows.decode(engine.tables, engine.lens), engine.slots >= 0
        changes |= set((engine.lens - before).clamp(-1, 2).tolist())
        before = engine.lens.clone()
        for layer, (indices, output) in zip(engine.layers, engine.results, strict=True):
            descale = float(layer.descale)
            stored = layer.kv.gather(engine.slots[live])[0] * descale
            torch.testing.assert_close(stored, layer.keys[live], rtol=2**-4, atol=2**-8)
            scoring = mqa.Scoring(k_descale=descale, v_descale=descale)
            assert_attention(
                output, mqa.reference_attention(layer.q, layer.kv, rows, scoring).output
            )

            q, q_scales = mqa.quantize_queries(layer.index_q, layer.index.layout)
            logits = mqa.reference_logits(q, layer.weights, layer.index, rows, q_scales=q_scales)
            for row, chosen, length in zip(logits, indices, rows.ends, strict=True):
                count = min(K, length)
                assert (chosen[count:] == -1).all()
                assert (chosen[:count].diff() > 0).all()
                best = row.topk(count).values
                # Keys that score alike within the kernel's error may swap places.
                slack = 1e-3 * float(row[:length].abs().max()) if length else 0
                torch.testing.assert_close(
                    row[chosen[:count]].sort(descending=True).values, best, rtol=0, atol=slack
                )
    engine.select_plan.check()
    assert changes == {-1, 0, 1, 2}
