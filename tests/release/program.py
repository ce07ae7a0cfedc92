"""A user's program, written against 0.1.0's client. It saves every answer that it gets.

Leave its calls as they are: `0.1.0/answers.npz` holds what 0.1.0's server answered to them.
Keys, queries and weights of the indexer are small integers, so its logits are exact on any device.
"""

import argparse
import asyncio
import inspect

import ml_dtypes
import numpy as np

import mqa_client
from mqa_client import AsyncClient, CallShape, Client, MqaError

LAYERS = 3
TABLES = np.array([[5, 2], [7, 0]])
LENS = np.array([100, 30])


def slots_of(sequence, positions):
    positions = np.asarray(positions)
    return TABLES[sequence, positions // 64] * 64 + positions % 64


PROMPT_SLOTS = np.concatenate([slots_of(i, range(length)) for i, length in enumerate(LENS)])
BATCH = {"block_tables": TABLES, "context_lens": LENS}
# Unlike `default_rng`, this gives the same numbers in every NumPy.
RANDOM = np.random.RandomState(0)


def integers(*shape):
    return RANDOM.randint(-3, 4, shape).astype(ml_dtypes.bfloat16)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(ml_dtypes.bfloat16)


async def done(result):
    """Lets the program take either client."""
    return await result if inspect.isawaitable(result) else result


def decode_steps(cache):
    """Two steps that each add a token to both sequences."""
    for added in (1, 2):
        lens = LENS + added
        slots = [slots_of(i, length - 1) for i, length in enumerate(lens)]
        yield added, cache.step(block_tables=TABLES, context_lens=lens, slots=slots)


async def indexer(client):
    warm = [CallShape(heads=32)]
    cache = await done(client.create_index_cache("index", layers=LAYERS, num_blocks=8, warm=warm))
    for layer in range(LAYERS):
        await done(cache.write(layer=layer, keys=integers(130, 128), slots=PROMPT_SLOTS))

    def queries(rows):
        return {"q": integers(rows, 32, 128), "weights": integers(rows, 32).astype(np.float32)}

    scored = await done(cache.logits(layer=0, **queries(2), **BATCH, split_kv=2, width=120))
    yield "logits", scored.logits
    yield "logits split", [scored.schedule, scored.split_kv]

    prefill = {**queries(40), **BATCH, "cu_seqlens_q": [0, 10, 40]}
    chosen = await done(
        cache.select(layer=1, **prefill, k=16, return_scores=True, return_slots=True)
    )
    for field in ("indices", "scores", "slots", "nan_count"):
        yield f"prefill {field}", getattr(chosen, field)

    ranges = {"row_sequences": [0, 1], "row_starts": [60, 4], "row_ends": [70, 4]}
    scored = await done(cache.logits(layer=2, **queries(2), block_tables=TABLES, **ranges))
    yield "logits of ranges", scored.logits

    for added, step in decode_steps(cache):
        with step:
            for layer in range(LAYERS):
                call = {"layer": layer, **queries(2), "keys": integers(2, 128)}
                chosen = await done(step.select(**call, k=16))
                yield f"step {added} layer {layer} indices", chosen.indices
            scored = await done(step.logits(**call, width=128))
            yield f"step {added} logits", scored.logits

    blocks = await done(cache.export_blocks(layer=0, block_ids=range(8)))
    inline = client.inline_index_cache(blocks.reshape(8, 64, 1, 132))
    yield "inline logits", (await done(inline.logits(**queries(2), **BATCH))).logits

    await done(cache.import_blocks(layer=1, block_ids=[1], blocks=blocks[7:]))
    await done(cache.copy_blocks(source_ids=[1], target_ids=[3], layer=1))
    yield "moved block", await done(cache.export_blocks(layer=1, block_ids=[3], layout="shuffled"))


async def attention(client):
    shape = {"layers": LAYERS, "num_blocks": 8, "kv_heads": 2, "head_dim": 64}
    cache = await done(client.create_kv_cache("kv", **shape, layout="shuffled"))
    await done(cache.warm([CallShape(heads=8)]))

    def tokens(count):
        return {"keys": floats(count, 2, 64), "values": floats(count, 2, 64)}

    for layer in range(LAYERS):
        await done(cache.write(layer=layer, **tokens(130), slots=PROMPT_SLOTS))

    prefill = {"q": floats(12, 8, 64), **BATCH, "cu_seqlens_q": [0, 1, 12]}
    scoring = {"softmax_scale": 0.2, "softcap": 5.0, "window": 20}
    per_head = {name: floats(8).astype(np.float32) / 8 for name in ("sinks", "alibi_slopes")}
    result = await done(cache.attend(layer=0, **prefill, **scoring, **per_head, return_lse=True))
    yield "prefill output", result.output
    yield "prefill lse", result.lse

    paged = {"kernel": "paged_decode", "split_kv": 2}
    result = await done(cache.attend(layer=1, q=floats(2, 8, 64), **BATCH, **paged))
    yield "paged output", result.output
    yield "paged kernel", [result.kernel, result.split_kv, str(result.output.dtype)]

    for added, step in decode_steps(cache):
        with step:
            for layer in range(LAYERS):
                result = await done(step.attend(layer=layer, q=floats(2, 8, 64), **tokens(2)))
                yield f"step {added} layer {layer} output", result.output

    inline = client.inline_kv_cache(floats(8, 64, 2, 64), floats(8, 64, 2, 64))
    yield "inline output", (await done(inline.attend(q=floats(2, 8, 64), **BATCH))).output


async def refusal(call, *args, **kwargs):
    try:
        await done(call(*args, **kwargs))
    except MqaError as error:
        return [type(error).__name__, bool(error.request_id)]


async def housekeeping(client):
    limits = (await done(client.info())).limits
    yield "limits", [limits.max_k, limits.max_split_kv, limits.max_context]
    for info in await done(client.list_caches()):
        spec = info.spec
        yield f"{info.name} spec", [type(spec).__name__, spec.layout, spec.head_dim]
        yield f"{info.name} size", [info.layers, info.num_blocks, info.block_bytes]

    cache = await done(client.index_cache("index"))
    call = {"layer": 0, "q": integers(2, 32, 128), "weights": integers(2, 32), "k": 4}
    outside = {"block_tables": TABLES + 1, "context_lens": LENS}
    yield "bad block", await refusal(cache.select, **call, **outside)
    with cache.step(**outside) as step:
        yield "bad block in a step", await refusal(step.select, **call)
    yield "name taken", await refusal(client.create_index_cache, "index", layers=1, num_blocks=1)
    yield "too big", await refusal(client.create_index_cache, "big", layers=1024, num_blocks=2**24)

    await done(cache.delete())
    await done(client.delete_cache("kv"))
    yield "deleted", await refusal(client.kv_cache, "kv")
    yield "stale", await refusal(cache.select, **call, **BATCH)
    with cache.step(**BATCH) as step:
        yield "stale in a step", await refusal(step.select, **call)


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("address")
    parser.add_argument("output")
    parser.add_argument("--lane", action="store_true")
    parser.add_argument("--asyncio", action="store_true")
    parser.add_argument("--token")
    args = parser.parse_args()

    kind = AsyncClient if args.asyncio else Client
    client = kind(args.address, lane=args.lane, token=args.token)
    answers = {}
    for part in (indexer, attention, housekeeping):
        async for name, answer in part(client):
            array = np.asarray(answer)
            # NumPy cannot save bfloat16.
            answers[name] = array.astype(np.float32) if array.dtype.kind == "V" else array
    await done(client.close())
    np.savez_compressed(args.output, **answers)
    print(mqa_client.__file__)


if __name__ == "__main__":
    asyncio.run(main())
