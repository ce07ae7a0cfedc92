"""`python writer.py ADDRESS` writes each number on stdin, by a bound call on every path at once."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from mqa_client import Client

BATCH = {"block_tables": [[0, 1]], "context_lens": [3], "slots": [2]}
LAYER = {"layer": 0, "q": np.eye(1, 128)[None], "weights": np.ones((1, 1))}


def write(number, step):
    return int(step.logits(**LAYER, keys=np.eye(1, 128) * number).logits[0, 2])


clients = [Client(sys.argv[1], lane=lane, retries=0) for lane in (False, True, "tcp")]
steps = [client.index_cache("index").step(**BATCH) for client in clients]
with ThreadPoolExecutor(len(steps)) as pool:
    for line in sys.stdin:
        print(*pool.map(partial(write, int(line)), steps), flush=True)
