"""What the chart makes of its values, with no cluster."""

import json
import re

import pytest
import yaml
from typer.main import get_command

from mqa_server.cli import app
from mqa_server.version import VERSION
from tests.deploy.chart import CHART, EVERYTHING, GPUS, HelmError


def pod_template(objects):
    return objects["StatefulSet", "mqa"]["spec"]["template"]


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
@pytest.mark.parametrize("gpu", GPUS)
def test_lint_finds_nothing(helm, gpu, values):
    assert "0 chart(s) failed" in helm.run("lint", "--strict", gpu=gpu, values=values)


def test_the_default_image_is_of_this_version(helm):
    (container,) = pod_template(helm.render())["spec"]["containers"]
    assert container["image"] == f"mqa-server-rocm:{VERSION}"


def test_every_flag_is_a_value_or_is_the_charts_own():
    schema = json.loads((CHART / "values.schema.json").read_text())
    values = set(schema["properties"]["server"]["properties"])
    own = {"port", "metrics-port", "config-file", "tuning-table", "token-file"}
    own |= {"tls-cert-file", "tls-key-file", "tls-client-ca-file"}
    not_for_pods = {"lane-dir", "lane-bytes", "cpu"}
    flags = {option.opts[0][2:] for option in get_command(app).commands["serve"].params}
    assert flags == values | own | not_for_pods


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("replica: 2", "'replica' not allowed"),
        ("replicas: 1.5", "/replicas"),
        ("image: {tag: 1.10}", "/image/tag"),
        ("server: {max_queue: 1}", "'max_queue' not allowed"),
        ("server: {port: 1}", "'port' not allowed"),
        ("server: {max-queue: 0}", "/server/max-queue"),
        ("server: {max-cache-bytes: 10Gi}", "/server/max-cache-bytes"),
        ("server: {max-scratch-bytes: 4294967296}", "/server/max-scratch-bytes"),
        ("server: {backend: cuda}", "/server/backend"),
        ("server: {drain-seconds: null}", "drain-seconds"),
        ("gpu: {nodeLabels: {a: [9]}}", "/gpu/nodeLabels/a/0"),
        ("resources: {limits: {amd.com/gpu: 2}}", "'amd.com/gpu' not allowed"),
        ("access: {token: {enabled: 'no'}}", "/access/token/enabled"),
        ("access: {token: {enabled: null}}", "/access/token"),
        ("access: {tls: {enabled: false, mutual: true}}", "mutual needs access.tls.enabled"),
        ("networkPolicy: {clients: [{podSelector: {app: a}}]}", "'app' not allowed"),
        ("kernelCache: {size: lots}", "/kernelCache/size"),
        ("configFile: {version: 1}", "/configFile"),
    ],
)
def test_a_bad_value_is_refused_by_name(helm, values, message):
    with pytest.raises(HelmError, match=re.escape(message)):
        helm.render(values=yaml.safe_load(values))


def test_an_install_without_a_gpus_values_says_what_to_add(helm):
    with pytest.raises(HelmError, match="install with values-mi300x"):
        helm.render(gpu=None)


@pytest.mark.parametrize("name", ["a.b", "1st", "a" * 53])
def test_a_release_name_that_pods_cannot_have_is_refused(helm, name):
    with pytest.raises(HelmError, match="the release's name is"):
        helm.render(name)


def test_a_pod_without_its_gpu_does_not_serve_from_the_cpu(helm):
    assert "--device=cuda:0" in pod_template(helm.render())["spec"]["containers"][0]["args"]


def test_the_operators_variables_win_over_the_charts(helm):
    objects = helm.render(values={"env": {"TRITON_CACHE_DIR": "/var/cache/mqa/other"}})
    env = {
        each["name"]: each["value"]
        for each in pod_template(objects)["spec"]["containers"][0]["env"]
    }
    assert env == {"HOME": "/tmp", "TRITON_CACHE_DIR": "/var/cache/mqa/other"}


def test_access_control_is_on_until_it_is_turned_off(helm):
    def guards(objects):
        args = pod_template(objects)["spec"]["containers"][0]["args"]
        return re.findall(r"--(\S+)-file=", " ".join(args)), {kind for kind, _ in objects}

    flags, kinds = guards(helm.render())
    assert flags == ["token", "tls-cert", "tls-key"]
    off = {"enabled": False}
    values = {"access": {"token": off, "tls": off}, "networkPolicy": off}
    assert kinds >= {"Secret", "NetworkPolicy"}
    assert guards(helm.render(values=values)) == ([], kinds - {"Secret", "NetworkPolicy"})


def test_an_empty_list_of_peers_closes_its_port(helm):
    objects = helm.render(values={"networkPolicy": {"clients": []}})
    (rule,) = objects["NetworkPolicy", "mqa"]["spec"]["ingress"]
    assert rule["ports"] == [{"port": "metrics"}]


def test_pods_roll_for_their_files_and_not_for_other_objects(helm):
    before = pod_template(helm.render(values=EVERYTHING))
    for name in ("configFile", "tuningTable"):
        assert pod_template(helm.render(values=EVERYTHING | {name: "other"})) != before
    elsewhere = {"replicas": 5, "monitoring": {}, "networkPolicy": {"enabled": False}}
    assert pod_template(helm.render(values=EVERYTHING | elsewhere)) == before
