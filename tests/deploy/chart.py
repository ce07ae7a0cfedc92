"""Helm, and the chart's files."""

import json
import subprocess

import yaml

from tests.deploy.programs import bare_environment
from tests.support import ROOT

CHART = ROOT / "deploy/chart"
GPUS = ("mi300x", "mi355x", "nvidia")
ALERTS_FILE = CHART / "files/alerts.yaml"
ALERTS = {
    rule["alert"]: rule for rule in yaml.safe_load(ALERTS_FILE.read_text())["groups"][0]["rules"]
}
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
EVERYTHING = yaml.safe_load((ROOT / "tests/deploy/everything.yaml").read_text())


class HelmError(Exception):
    pass


class Helm:
    """Knows only the cluster in `home`/kubeconfig, if there is one."""

    def __init__(self, home):
        self._home = home

    def run(self, *arguments, gpu="mi300x", values=None):
        files = [f"--values={CHART}/values-{gpu}.yaml"] if gpu else []
        result = subprocess.run(
            ["helm", *arguments, CHART, *files, "--values=-"],
            input=json.dumps(values or {}),
            env=bare_environment(self._home),
            capture_output=True,
            text=True,
            timeout=120,
        )
        if result.returncode:
            raise HelmError(result.stderr + result.stdout)
        return result.stdout

    def render(self, release="mqa", **settings):
        """The objects, by kind and name."""
        text = self.run("template", "--namespace=models", release, **settings)
        objects = filter(None, yaml.safe_load_all(text))
        return {(each["kind"], each["metadata"]["name"]): each for each in objects}
