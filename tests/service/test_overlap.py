"""A step's call can be submitted, and collected later."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import zip_longest

import numpy as np
import pytest

from mqa_client import (
    AsyncClient,
    DeadlineExceeded,
    InvalidArgument,
    MqaError,
    StaleHandle,
    Unavailable,
)
from mqa_client.transport import retries
from mqa_server.engine.queue import DeviceQueue
from mqa_server.errors import Stopping
from tests.service.binding import (
    BINDINGS,
    LAYERS,
    assert_same,
    caches_for,
    forget_bindings,
    layer_of,
    opened_with,
    steps,
)
from tests.service.support import busy_device, metric, wait_until


@pytest.fixture(scope="module")
def server(lane_server):
    return lane_server


def query(scale=1.0, **more):
    """Arguments under which a key's logit is its first element, times `scale`."""
    q = np.zeros((1, 8, 128), np.float32)
    q[0, 0, 0] = 1
    return {"layer": 0, "q": q, "weights": np.full((1, 8), scale, np.float32), **more}


def keys(*logits):
    return np.eye(1, 128, dtype=np.float32) * np.array(logits, np.float32)[:, None]


def values(result):
    return result.logits[0].tolist()


@pytest.fixture
def cache(client, linked):
    client.create_index_cache("index", layers=1, num_blocks=2)
    cache = linked.index_cache("index")
    cache.write(layer=0, keys=keys(1, 2, 3), slots=range(3))
    return cache


@pytest.fixture(params=["first", "bound"])
def step(request, cache):
    """Its logits are 1, 2 and 3, and it appends the last key."""
    step = cache.step(block_tables=[[0, 1]], context_lens=[3], slots=[2])
    for _ in range(5 * (request.param == "bound")):
        step.logits(**query())
        step.logits(**query(keys=keys(3)))
    return step


@pytest.fixture
def held(server, client, cache):
    """Within it, no call finishes."""
    if server.device.arch != "cpu":
        pytest.skip("the device is held inside the torch back end")

    @contextmanager
    def held():
        with pytest.MonkeyPatch.context() as patch, busy_device(patch, client.index_cache("index")):
            patch.undo()
            yield

    return held


@pytest.mark.parametrize("operation", ["select", "logits", "attend"])
def test_two_micro_batches_keep_a_link_each_and_their_bindings(client, linked, messages, operation):
    bound, unary = caches_for(client, operation)
    bound = opened_with(linked, bound)

    def moved(batch):
        """The same sequences, in the block before each of theirs."""
        tables, slots = np.array(batch["block_tables"]), np.array(batch["slots"])
        return batch | {"block_tables": tables - 1, "slots": np.maximum(slots - 64, -1)}

    def micro_batch(batches):
        for batch in batches:
            with bound.step(**batch) as step:
                for layer in range(LAYERS):
                    call = layer_of(operation, layer) | {"layer": layer}
                    expected = getattr(unary, operation)(**call, **batch)
                    pending = getattr(step.submit, operation)(**call)
                    yield
                    assert_same(pending.result(), expected)

    rounds = list(zip_longest(micro_batch(steps()), micro_batch(map(moved, steps()))))
    assert len(rounds) == 5 * LAYERS
    assert messages[operation.capitalize()] <= 2 * (5 * LAYERS + BINDINGS[operation])
    assert len(linked._transport._links) == 2


def test_steps_that_met_on_one_link_part_for_good(cache, messages):
    first, second = (cache.step(block_tables=[[0]], context_lens=[n]) for n in (2, 3))
    first.logits(**query()), second.logits(**query())
    for order in [(first, second), (second, first)] * 3:
        calls = {step: step.submit.logits(**query()) for step in order}
        assert [values(calls[step].result()) for step in (first, second)] == [[1, 2], [1, 2, 3]]
    assert messages["Logits"] == 3


def test_submit_returns_before_the_call_runs_and_frees_its_arguments(step, held):
    call = query(2, keys=keys(4))
    with held():
        pending = step.submit.logits(**call)
        for name in ("q", "weights", "keys"):
            call[name][...] = np.nan
    assert values(pending.result()) == [2, 4, 8]
    assert pending.result() is pending.result()


def test_the_server_works_before_the_result_is_asked_for(step, client):
    pending, other = step.submit.logits(**query(keys=keys(4))), client.index_cache("index")
    batch = {"block_tables": [[0]], "context_lens": [3]}
    wait_until(lambda: values(other.logits(**query(), **batch)) == [1, 2, 4])
    assert values(pending.result()) == [1, 2, 4]


def test_a_call_too_large_to_bind_overlaps(cache, held):
    rows = 600
    call = {"q": np.tile(query()["q"], (rows, 1, 1)), "weights": np.ones((rows, 8), np.float32)}
    with cache.step(block_tables=[[0]], context_lens=[[3] * rows]) as step:
        step.logits(layer=0, **call)
        assert not step._bound
        with held():
            pending = step.submit.logits(layer=0, **call)
            call["q"][...] = 0
        assert pending.result().logits.tolist() == [[1, 2, 3]] * rows


def test_a_call_that_is_sent_again_has_its_old_arguments_and_outlives_its_step(step):
    forget_bindings(step)
    with step:
        pending = step.submit.logits(**(call := query(2)))
    call["weights"][...] = 0
    assert values(pending.result()) == [2, 4, 6]


@pytest.mark.parametrize("appends", [False, True])
def test_only_a_read_is_retried(step, monkeypatch, appends):
    acquire, refusals = DeviceQueue.acquire, [Stopping("not now")]

    def refusing(*arguments, **options):
        if refusals:
            raise refusals.pop()
        return acquire(*arguments, **options)

    monkeypatch.setattr(DeviceQueue, "acquire", refusing)
    monkeypatch.setattr(retries, "_PAUSES", [0])
    pending = step.submit.logits(**(call := query(2, keys=keys(3) if appends else None)))
    call["weights"][...] = 0
    if appends:
        with pytest.raises(Unavailable, match="not now"):
            pending.result()
    else:
        assert values(pending.result()) == [2, 4, 6]
    assert not refusals


def test_errors_come_from_result_each_time(client, step):
    def check(kind, message, **changes):
        pending = step.submit.logits(**query(**changes))
        for _ in range(2):
            with pytest.raises(kind, match=message):
                pending.result()

    check(InvalidArgument, "layer is 7", layer=7)
    check(InvalidArgument, "q is not an array", q=[[1], []])
    check(InvalidArgument, "width is 1", width=1)
    check(TypeError, "unexpected keyword argument 'wide'", wide=1)
    assert values(step.submit.logits(**query()).result()) == [1, 2, 3]
    client.delete_cache("index")
    check(StaleHandle, "index")
    with step:
        pass
    check(MqaError, "the step has ended")


def test_an_answer_keeps_past_the_timeout(step):
    step.logits(**query(width=3))  # Compiles the kernels.
    pending = step.submit.logits(**query(timeout=0.5))
    time.sleep(0.6)
    assert values(pending.result()) == [1, 2, 3]


def test_result_waits_no_longer_than_the_timeout(step, held):
    with held(), pytest.raises(DeadlineExceeded):
        step.submit.logits(**query(timeout=0.1)).result()
    assert values(step.logits(**query(2))) == [2, 4, 6]


def test_a_dropped_call_neither_answers_another_nor_lands_after_it(linked, step, held):
    with held():
        step.submit.logits(**query(9, keys=keys(9)))
        assert len(linked._transport._abandoned) == 1
        later = step.submit.logits(**query(keys=keys(4)))
    assert values(later.result()) == values(step.logits(**query())) == [1, 2, 4]


def test_closing_the_client_ends_its_calls(server, linked, step, held):
    with held(), ThreadPoolExecutor(1) as pool:
        left, awaited = step.submit.logits(**query()), step.submit.logits(**query())
        waiting = pool.submit(awaited.result)
        wait_until(awaited._lock.locked)
        linked.close()
        assert isinstance(waiting.exception(10), MqaError)
    wait_until(lambda: metric(server, "mqa_streams") == 0)
    with pytest.raises(MqaError, match="the client is closed"):
        left.result()


def test_threads_get_the_same_result_of_one_call(step, held):
    with ThreadPoolExecutor(3) as pool, held():
        pending = step.submit.logits(**query())
        waiting = [pool.submit(pending.result) for _ in range(3)]
    assert all(future.result() is pending.result() for future in waiting)
    assert values(pending.result()) == [1, 2, 3]


def test_an_async_client_overlaps_with_tasks(server, lane, cache, held, messages):
    async def run():
        async with AsyncClient(server.address, lane=lane) as linked:
            index = await linked.index_cache("index")
            both = [index.step(block_tables=[[0]], context_lens=[n]) for n in (2, 3)]
            for scale in (1, 2, 4):
                with held():
                    tasks = [asyncio.create_task(step.logits(**query(scale))) for step in both]
                    await asyncio.to_thread(
                        wait_until, lambda: metric(server, "mqa_queue_depth") == 2
                    )
                short, long = map(values, await asyncio.gather(*tasks))
                assert (short, long) == ([scale, 2 * scale], [scale, 2 * scale, 3 * scale])

    asyncio.run(run())
    assert messages["Logits"] == 2 + 3 * 2  # Holding the device takes two.
