"""What the chart makes of its values, with no cluster."""

import json
import re
from contextlib import nullcontext

import pytest
import yaml
from typer import BadParameter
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
    own |= {"tls-cert-file", "tls-key-file", "tls-client-ca-file", "state-dir"}
    own |= {"lane-dir", "lane-port"}
    not_for_pods = {"cpu"}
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
        ("server: {max-cache-bytes: 10 gigs}", "/server/max-cache-bytes"),
        ("server: {max-reply-bytes: 100}", "/server/max-reply-bytes"),
        ("server: {graphs: 'off'}", "/server/graphs"),
        ("tmpSize: 1", "/tmpSize"),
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
        ("tcpLanes: 50052", "/tcpLanes"),
        ("scheduler: {container: {args: [a]}}", "missing property 'image'"),
        ("scheduler: {container: {image: a, name: b}}", "/scheduler/container/name"),
        ("scheduler: {ingress: [{from: []}]}", "scheduler.ingress has no ports"),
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
    args = pod_template(helm.render())["spec"]["containers"][0]["args"]
    assert "--device=gpu" in args


@pytest.mark.parametrize("graphs", [True, False])
def test_the_server_reads_the_graphs_switch_and_sizes_with_units(helm, graphs):
    server = {"graphs": graphs, "max-cache-bytes": "100Gi", "max-reply-bytes": "64MiB"}
    args = pod_template(helm.render(values={"server": server}))["spec"]["containers"][0]["args"]
    args = [arg for arg in args if "-file=" not in arg]
    read = get_command(app).commands["serve"].make_context("serve", args[1:]).params
    assert read["graphs"] is graphs
    assert (read["max_cache_bytes"], read["max_reply_bytes"]) == (100 << 30, 64 << 20)


@pytest.mark.parametrize(
    ("size", "is_size"),
    [(size, True) for size in ("4096", "4_096", "4096B", "8G", "8gb", "8Gi", "8 GiB", "1.5T")]
    + [(size, False) for size in ("", "Gi", "1.5", ".5G", "-8G", "1e9", "8iB", "8P", "8 gigs")],
)
def test_the_chart_takes_the_sizes_that_the_server_takes(helm, size, is_size):
    with nullcontext() if is_size else pytest.raises(HelmError, match="/server/max-cache-bytes"):
        helm.render(values={"server": {"max-cache-bytes": size}})
    with nullcontext() if is_size else pytest.raises(BadParameter, match="is no size"):
        get_command(app).commands["serve"].make_context("serve", [f"--max-cache-bytes={size}"])


def test_every_folder_on_the_node_has_a_limit(helm):
    volumes = pod_template(helm.render(values={"tmpSize": "1Gi"}))["spec"]["volumes"]
    limits = {each["name"]: each["emptyDir"]["sizeLimit"] for each in volumes if "emptyDir" in each}
    assert limits == {"tmp": "1Gi", "state": "16Mi", "kernels": "10Gi"}


def test_the_state_folder_is_a_volume_of_its_own(helm):
    (container,) = pod_template(helm.render())["spec"]["containers"]
    (mount,) = (each for each in container["volumeMounts"] if each["name"] == "state")
    assert f"--state-dir={mount['mountPath']}" in container["args"]
    assert not mount.get("readOnly")


def test_the_operators_variables_win_over_the_charts(helm):
    objects = helm.render(values={"env": {"TRITON_CACHE_DIR": "/var/cache/mqa/other"}})
    env = {
        each["name"]: each["value"]
        for each in pod_template(objects)["spec"]["containers"][0]["env"]
    }
    assert env == {
        "HOME": "/tmp",
        "HSA_DISABLE_COREDUMP_ON_EXCEPTION": "1",
        "TRITON_CACHE_DIR": "/var/cache/mqa/other",
    }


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


@pytest.mark.parametrize("is_on", [False, True])
def test_the_lane_port_is_open_everywhere_or_nowhere(helm, is_on):
    objects = helm.render(values={"tcpLanes": True} if is_on else {})
    (container,) = pod_template(objects)["spec"]["containers"]
    clients, _ = objects["NetworkPolicy", "mqa"]["spec"]["ingress"]
    service = objects["Service", "mqa"]["spec"]
    assert {
        "--lane-port=50052" in container["args"],
        {"name": "lanes", "containerPort": 50052} in container["ports"],
        {"name": "lanes", "port": 50052, "targetPort": "lanes"} in service["ports"],
        {"port": "lanes"} in clients["ports"],
    } == {is_on}


def test_a_scheduler_keeps_its_own_settings_and_brings_the_authority_of_its_own_secret(helm):
    own = {
        "image": "scheduler",
        "env": [{"name": "MQA_ADDRESS", "value": "[::1]:50051"}],
        "securityContext": {"runAsUser": 7},
    }
    values = {"scheduler": {"container": own}, "access": {"tls": {"existingSecret": "own"}}}
    _, container = pod_template(helm.render(values=values))["spec"]["containers"]
    token = {"name": "MQA_TOKEN_FILE", "value": "/etc/mqa/token/token"}
    assert container["env"] == [token, *own["env"]]
    assert container["securityContext"] == own["securityContext"]
    assert [mount["name"] for mount in container["volumeMounts"]] == ["lanes", "token"]


def test_pods_roll_for_their_files_and_not_for_other_objects(helm):
    before = pod_template(helm.render(values=EVERYTHING))
    for name in ("configFile", "tuningTable"):
        assert pod_template(helm.render(values=EVERYTHING | {name: "other"})) != before
    elsewhere = {"replicas": 5, "monitoring": {}, "networkPolicy": {"enabled": False}}
    assert pod_template(helm.render(values=EVERYTHING | elsewhere)) == before
