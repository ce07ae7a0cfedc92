"""Latent attention on the metrics port."""

import numpy as np

from mqa_client import Client
from tests.service import v4
from tests.service.latent import attend_call, batch_of, index_part, sparse_caches
from tests.service.support import metric


def test_a_layer_counts_once_with_its_nans_and_its_unread_tokens(graph_server, lane):
    def counts():
        own = {"operation": "SelectAttend"}
        return np.array(
            [
                metric(graph_server, "mqa_requests_total", **own, status="OK"),
                metric(graph_server, "mqa_stage_duration_seconds_count", **own, stage="kernel"),
                metric(graph_server, "mqa_split_kv_count", **own),
                metric(graph_server, "mqa_requests_total", operation="Select"),
                metric(graph_server, "mqa_nan_scores_total"),
                metric(graph_server, "mqa_unread_appends_total"),
            ]
        )

    with Client(graph_server.address, lane=lane) as client:
        (latent, index), before = sparse_caches(client), counts()
        call = attend_call(0) | index_part()
        call["weights"][1] = np.nan
        with latent.step(**batch_of(20, 7)) as step:
            for _ in range(6):  # The last are replayed, if there are graphs.
                step.select_attend(index, **call)
        latent.select_attend(index, **call, **batch_of(20, 7) | {"slots": [19, 40]})
        assert (counts() - before).tolist() == [7, 7, 7, 0, 7 * 7, 1]
        latent.delete(), index.delete()


def test_memory_and_checks_have_the_familys_labels(serve):
    with serve() as server, Client(server.address) as client:
        assert metric(server, "mqa_cache_bytes", kind="latent") == 0
        model = v4.Model(client)
        model.run(v4.spans(0, 0, 8), is_judged=False)
        model.window.attend(**attend_call(0, head_dim=512), **batch_of(9, 9))
        assert metric(server, "mqa_requests_total", operation="V4Attend", status="OK") == 4
        assert metric(server, "mqa_unread_appends_total") == 0
        for family in ("latent", "sparse"):
            assert metric(server, "mqa_backend_checks_total", family=family) > 0
        kinds = {x: metric(server, "mqa_cache_bytes", kind=x) for x in ("latent", "compressor")}
        assert all(kinds.values())
        index_bytes = metric(server, "mqa_cache_bytes", kind="index")
        assert sum(kinds.values()) + index_bytes == client.info().cache_bytes
