"""`python writer.py ADDRESS LANE` binds a write, and makes it again for each number on stdin."""

import sys

import numpy as np

from mqa_client import Client

address, lane = sys.argv[1], {"stream": False, "lane": True, "tcp": "tcp"}[sys.argv[2]]
layer = {"layer": 0, "q": np.eye(1, 128)[None], "weights": np.ones((1, 1))}
cache = Client(address, lane=lane, retries=0).index_cache("index")
with cache.step(block_tables=[[0, 1]], context_lens=[3], slots=[2]) as step:
    for line in sys.stdin:
        print(step.logits(**layer, keys=np.eye(1, 128) * int(line)).logits[0, 2], flush=True)
