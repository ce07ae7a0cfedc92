"""The same cases, under promtool and in a real Prometheus. Some packages have only the latter."""

import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from wsgiref.simple_server import make_server

import pytest
import yaml

from tests.deploy.alert_cases import CASES, MINUTES
from tests.deploy.chart import ALERTS, ALERTS_FILE
from tests.deploy.programs import eventually
from tests.deploy.prometheus import running_prometheus

JOB = 'job="mqa-server"'


def labelled(series, labels):
    return series.replace("{", f'{{{labels},instance="mqa-0",').replace(",}", "}")


@pytest.fixture(scope="module")
def firing(tmp_path_factory):
    """Gives the labels of the alerts that a case's rule has at its end."""
    end = int(time.time()) - 60
    samples = "".join(
        f"{name} {value} {(end - 60 * (MINUTES - minute)) * 1000}\n"
        for case_id, case in CASES.items()
        for series, values in case.series.items()
        for name in [labelled(series, f'{JOB},case="{case_id}"')]
        for minute, value in enumerate(values)
    )

    def exporter(_, start_response):
        start_response("200 OK", [("Content-Type", "text/plain; version=0.0.4")])
        return [samples.encode()]

    def firing(case_id):
        rule = rules[CASES[case_id].alert]
        query = rule["query"].replace(JOB, f'{JOB},case="{case_id}"')
        found = ask("query_range", query=query, start=end - rule["duration"], end=end, step=60)
        throughout = rule["duration"] // 60 + 1
        return [each["metric"] for each in found["result"] if len(each["values"]) == throughout]

    with make_server("127.0.0.1", 0, exporter) as server, ThreadPoolExecutor(1) as pool:
        pool.submit(server.serve_forever)
        targets = [{"targets": [f"127.0.0.1:{server.server_port}"]}]
        scrape = {"job_name": "cases", "honor_labels": True, "static_configs": targets}
        folder = tmp_path_factory.mktemp("alerts")
        try:
            with running_prometheus(folder, scrape, yaml.safe_load(ALERTS_FILE.read_text())) as ask:
                eventually(lambda: ask("query", query='up{job="cases"} == 1')["result"])
                rules = {rule["name"]: rule for rule in ask("rules")["groups"][0]["rules"]}
                yield firing
        finally:
            server.shutdown()


@pytest.mark.parametrize("name", ALERTS)
def test_an_alert_says_what_to_do_and_has_both_kinds_of_case(name):
    assert set(ALERTS[name]["annotations"]) == {"summary", "action"}
    assert {case.fires for case in CASES.values() if case.alert == name} == {True, False}


@pytest.mark.parametrize("case_id", CASES)
def test_prometheus_agrees_with_a_case(firing, case_id):
    case, alerts = CASES[case_id], firing(case_id)
    assert len(alerts) == case.fires
    named = re.findall(r"\$labels\.(\w+)", ALERTS[case.alert]["annotations"]["summary"])
    assert all(label in labels for label in named for labels in alerts)


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")
def test_promtool_agrees_with_every_case(tmp_path):
    tests = [
        {
            "name": case_id,
            "interval": "1m",
            "input_series": [
                {"series": labelled(series, JOB), "values": " ".join(map(str, values))}
                for series, values in case.series.items()
            ],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{case.alert}",alertstate="firing"}})',
                    "eval_time": f"{MINUTES}m",
                    "exp_samples": [{"labels": "{}", "value": 1}] if case.fires else [],
                }
            ],
        }
        for case_id, case in CASES.items()
    ]
    suite = tmp_path / "suite.yaml"
    suite.write_text(yaml.safe_dump({"rule_files": [str(ALERTS_FILE)], "tests": tests}))
    result = subprocess.run(["promtool", "test", "rules", suite], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
