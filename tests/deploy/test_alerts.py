import re
import subprocess

import pytest
import yaml

from tests.deploy.alert_cases import CASES, MINUTES
from tests.deploy.chart import ALERTS, ALERTS_FILE


@pytest.mark.parametrize("name", ALERTS)
def test_an_alert_says_what_to_do_and_has_both_kinds_of_case(name):
    assert set(ALERTS[name]["annotations"]) == {"summary", "action"}
    assert {case.fires for case in CASES.values() if case.alert == name} == {True, False}


def scraped(series):
    return series.replace("{", '{job="mqa-server",instance="mqa-0",').replace(",}", "}")


def expectation(case):
    """An alert that fires must have the labels that its summary names."""
    named = re.findall(r"\$labels\.(\w+)", ALERTS[case.alert]["annotations"]["summary"])
    labelled = "".join(f',{label}!=""' for label in named if case.fires)
    return {
        "expr": f'count(ALERTS{{alertname="{case.alert}",alertstate="firing"{labelled}}})',
        "eval_time": f"{MINUTES}m",
        "exp_samples": [{"labels": "{}", "value": 1}] if case.fires else [],
    }


def test_promtool_agrees_with_every_case(tmp_path):
    tests = [
        {
            "name": case_id,
            "interval": "1m",
            "input_series": [
                {"series": scraped(series), "values": " ".join(map(str, values))}
                for series, values in case.series.items()
            ],
            "promql_expr_test": [expectation(case)],
        }
        for case_id, case in CASES.items()
    ]
    suite = tmp_path / "suite.yaml"
    suite.write_text(yaml.safe_dump({"rule_files": [str(ALERTS_FILE)], "tests": tests}))
    result = subprocess.run(["promtool", "test", "rules", suite], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
