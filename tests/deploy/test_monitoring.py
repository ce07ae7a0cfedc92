"""A real Prometheus scrapes a loaded server, as the release's ServiceMonitor says."""

import math
import re
import time
from urllib.parse import urlsplit

import numpy as np
import pytest

from mqa_client import Client, InvalidArgument
from tests.deploy.chart import ALERTS, DASHBOARD
from tests.deploy.programs import eventually
from tests.deploy.prometheus import running_prometheus
from tests.service.support import index_call, keys_with_logits, page
from tests.support import ROOT

OPERATOR = "apis/monitoring.coreos.com/v1"
QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}


def scrape_config(release, server):
    """What the Prometheus Operator makes of the ServiceMonitor, with a fixed target."""
    monitor = release.get("servicemonitors/mqa", OPERATOR)["spec"]
    service = release.get("services/mqa")
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    (endpoint,) = monitor["endpoints"]
    ports = {port["name"]: port["port"] for port in service["spec"]["ports"]}
    assert (
        f"--metrics-port={ports[endpoint['port']]}"
        in release.pod()["spec"]["containers"][0]["args"]
    )
    labels = {"namespace": release.namespace, "service": "mqa"}
    labels["__meta_kubernetes_pod_name"] = "mqa-0"
    return {
        "job_name": service["metadata"]["labels"][monitor["jobLabel"]],
        "static_configs": [{"targets": [urlsplit(server.metrics_url).netloc], "labels": labels}],
        "relabel_configs": [
            {"source_labels": step["sourceLabels"], "target_label": step["targetLabel"]}
            for step in endpoint["relabelings"]
        ],
    }


def load(client, seconds):
    """Each family, a stream, a NaN, an append that no row reads, and a refusal."""
    index = client.create_index_cache("index", layers=1, num_blocks=2)
    kv = client.create_kv_cache("kv", layers=1, num_blocks=2, kv_heads=1, head_dim=64)
    latent = client.create_latent_cache("latent", layers=1, num_blocks=2)
    batch = {"block_tables": [[0, 1]], "context_lens": [3]}
    layer = {"layer": 0, "q": np.ones((1, 8, 576)), "softmax_scale": 0.1}
    choice = {"index_q": np.ones((1, 8, 128)), "weights": np.ones((1, 8)), "k": 2}
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        index.write(layer=0, keys=keys_with_logits(1, 2, 4), slots=[0, 1, 2])
        index.select(**index_call(weights=np.full((1, 8), np.nan)), k=2)
        index.logits(**index_call(), keys=keys_with_logits(1), slots=[100])
        with kv.step(**batch) as step:
            step.attend(layer=0, q=np.ones((1, 8, 64)))
        with latent.step(**batch) as step:
            step.select_attend(index, **layer, **choice)
            step.attend(**layer, reuse_top_k=2)
        with pytest.raises(InvalidArgument):
            index.logits(**index_call(block_tables=[[99]]))
        time.sleep(0.05)


@pytest.fixture(scope="module")
def scraped(serve):
    return serve()


@pytest.fixture(scope="module")
def ask(full_release, scraped, tmp_path_factory):
    rules = full_release.get("prometheusrules/mqa", OPERATOR)["spec"]
    folder = tmp_path_factory.mktemp("monitoring")
    with running_prometheus(folder, scrape_config(full_release, scraped), rules) as ask:
        eventually(lambda: ask("query", query="up == 1")["result"])
        with Client(scraped.address) as client:
            load(client, seconds=4)
        yield ask


def filled_in(query, **variables):
    for name, value in ({"__rate_interval": "5m", "operation": ".*"} | variables).items():
        query = query.replace(f"${name}", value)
    return query


@pytest.mark.parametrize("name", QUERIES)
def test_a_dashboard_query_has_data_for_the_chosen_pod_only(ask, full_release, name):
    def numbers(namespace, instance):
        query = filled_in(QUERIES[name], namespace=namespace, instance=instance)
        values = (float(each["value"][1]) for each in ask("query", query=query)["result"])
        return list(filter(math.isfinite, values))

    assert numbers(".*", ".*")
    assert numbers(full_release.namespace, "mqa-0")
    assert not numbers(full_release.namespace, "mqa-1")
    assert not numbers("other", "mqa-0")


@pytest.mark.parametrize(
    ("name", "operation", "legend"),
    [
        ("Calls A", "SelectAttend", {"operation": "SelectAttend"}),
        ("Latency B", "LatentAttend", {"operation": "LatentAttend"}),
        ("Latency by stage, p50 A", "SelectAttend", {"stage": "kernel"}),
        ("Mean SplitKV A", "SelectAttend", {"operation": "SelectAttend"}),
        ("Cache memory A", ".*", {"kind": "latent"}),
    ],
)
def test_the_dashboard_shows_latent_attention(ask, name, operation, legend):
    query = filled_in(QUERIES[name], namespace=".*", instance=".*", operation=operation)
    [series] = [each for each in ask("query", query=query)["result"] if each["metric"] == legend]
    assert float(series["value"][1]) > 0


def test_the_dashboards_menus_have_choices(ask, full_release):
    choices = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            match = {"match[]": filled_in(series, namespace=".*")}
            choices[variable["name"]] = ask(f"label/{label}/values", **match)
    assert (choices["namespace"], choices["instance"]) == ([full_release.namespace], ["mqa-0"])
    assert {"Select", "Attend", "LatentAttend", "SelectAttend", "V4Attend"} <= set(
        choices["operation"]
    )


def test_every_series_that_an_alert_reads_exists_and_is_the_releases_own(ask):
    (group,) = ask("rules")["groups"]
    assert [rule["name"] for rule in group["rules"]] == list(ALERTS)
    for rule in group["rules"]:
        assert not re.search(r"\b(mqa_\w+|process_\w+|up)\b(?!\{)", rule["query"])
        for selector in re.findall(r"\w+\{.*?\}", rule["query"]):
            assert 'service="mqa"' in selector
            assert ask("query", query=selector)["result"], selector


def test_the_loads_mistakes_fire_their_alerts_and_no_other(ask):
    def firing():
        alerts = ask("alerts")["alerts"]
        return {each["annotations"]["summary"] for each in alerts if each["state"] == "firing"}

    eventually(lambda: len(firing()) >= 2)
    assert firing() == {
        "A selection met NaN logits on mqa-0.",
        "Calls to mqa-0 append tokens that none of their rows reads.",
    }


def test_the_manual_has_every_metric_and_alert(scraped):
    manual = (ROOT / "docs/monitoring.md").read_text()
    names = re.findall(r"# TYPE (mqa_\w+)", page(scraped.metrics_url)[1])
    metrics = {name for name in names if not name.endswith("_created")}
    assert set(re.findall(r"`(mqa_\w+)`", manual)) == metrics
    rows = re.findall(r"^\| `(Mqa\w+)` \|.*\| (.*) \|$", manual, re.MULTILINE)
    actions = {name: rule["annotations"]["action"] for name, rule in ALERTS.items()}
    assert {name: f"{action.replace('`', '')}." for name, action in rows} == actions
