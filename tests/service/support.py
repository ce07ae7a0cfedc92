import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import torch
from prometheus_client.parser import text_string_to_metric_families

from mqa_kernels.indexer import torch_backend


def page(url):
    """The status and the text."""
    try:
        response = build_opener(ProxyHandler({})).open(url, timeout=10)
    except HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode().strip()


def probe(server, name):
    return page(server.metrics_url.replace("metrics", name))


def metric(server, name, **labels):
    """The sum of the matching samples, read from the real metrics port."""
    families = text_string_to_metric_families(page(server.metrics_url)[1])
    samples = [s for family in families for s in family.samples if s.name == name]
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


def index_call(rows=1, lens=(3,), **changes):
    """Arguments under which a key's logit is its first element, if that is positive."""
    q, weights = torch.zeros(rows, 8, 128), torch.zeros(rows, 8)
    q[:, 0, 0] = weights[:, 0] = 1
    batch = {"block_tables": [[0, 1]] * len(lens), "context_lens": lens}
    return {"layer": 0, "q": q, "weights": weights, **batch, **changes}


def keys_with_logits(*logits):
    keys = torch.zeros(len(logits), 128)
    keys[:, 0] = torch.tensor(logits)
    return keys


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def busy_device(monkeypatch, cache):
    """Holds the device inside a kernel. Yields a pool of threads for other calls."""
    cache.logits(**index_call())  # The back end's check must see the real kernel.
    entered, release = threading.Event(), threading.Event()
    monkeypatch.setattr(torch_backend, "logits", lambda *_: (entered.set(), release.wait(20)))
    with ThreadPoolExecutor(4) as pool:
        pool.submit(cache.logits, **index_call())
        assert entered.wait(20)
        try:
            yield pool
        finally:
            release.set()
