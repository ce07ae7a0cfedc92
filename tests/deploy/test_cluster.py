"""The chart, installed and upgraded on a real control plane."""

import json

import pytest

from tests.deploy.chart import DASHBOARD, EVERYTHING, GPUS
from tests.deploy.programs import eventually

NODES = {
    "mi210": ("amd.com/gpu", {"amd.com/gpu.device-id": "740f"}),
    "mi300x": ("amd.com/gpu", {"amd.com/gpu.device-id": "74a1"}),
    "mi355x": ("amd.com/gpu", {"amd.com/gpu.device-id": "75a3"}),
    "t4": ("nvidia.com/gpu", {"nvidia.com/gpu.compute.major": "7"}),
    "nvidia": ("nvidia.com/gpu", {"nvidia.com/gpu.compute.major": "9"}),
}
MUTUAL = {"access": {"tls": {"mutual": True}}}


@pytest.fixture
def nodes(cluster, release):
    """Each has one GPU and the usual taint, and is in a pool for this release alone."""
    pool = {"pool": release.namespace}
    for name, (resource, labels) in NODES.items():
        node = {
            "metadata": {"name": f"{name}.{release.namespace}", "labels": labels | pool},
            "spec": {"taints": [{"key": resource, "value": "present", "effect": "NoSchedule"}]},
            "status": {"capacity": {"cpu": "64", "memory": "1Ti", "pods": "9", resource: "1"}},
        }
        cluster.call("POST", "/api/v1/nodes", node)
    return pool


def secrets_of(release):
    return {name: release.secret(f"mqa-{name}") for name in ("token", "ca", "tls", "client")}


def changed(before, after):
    return {name for name in before if before[name] != after[name]}


@pytest.mark.parametrize("gpu", GPUS)
def test_a_pod_takes_one_gpu_of_its_kind_and_no_other(release, nodes, gpu):
    release.apply(gpu=gpu, values={"replicas": 2, "nodeSelector": nodes})

    def placement(number):
        conditions = eventually(lambda: release.pod(number)["status"].get("conditions"))
        return release.pod(number)["spec"].get("nodeName") or conditions[0]["reason"]

    assert {placement(0), placement(1)} == {f"{gpu}.{release.namespace}", "Unschedulable"}


def test_the_namespace_would_refuse_a_less_restricted_pod(cluster, full_release):
    spec = full_release.pod()["spec"]
    spec["containers"][0]["securityContext"]["allowPrivilegeEscalation"] = True
    with pytest.raises(OSError, match="403") as refusal:
        cluster.call("POST", full_release.path("pods"), {"metadata": {"name": "lax"}, "spec": spec})
    assert b"violates PodSecurity" in refusal.value.read()


def test_the_addresses_in_the_notes_are_the_pods_own(release):
    notes = release.apply(values={"replicas": 2})
    service = release.get("services/mqa")["spec"]
    assert service["clusterIP"] == "None"
    for pod in (release.pod(0), release.pod(1)):
        assert service["selector"].items() <= pod["metadata"]["labels"].items()
        spec = pod["spec"]
        assert f"{spec['hostname']}.{spec['subdomain']}.{release.namespace}.svc:50051" in notes
    assert release.secret("mqa-token")["token"].decode() not in notes


def test_values_reach_the_cluster_as_they_were_given(full_release):
    pod = full_release.pod(1)
    container, _ = (spec := pod["spec"])["containers"]
    env = {each["name"]: each["value"] for each in container["env"]}
    assert EVERYTHING["env"].items() <= env.items()
    assert EVERYTHING["podLabels"].items() <= pod["metadata"]["labels"].items()
    assert EVERYTHING["podAnnotations"].items() <= pod["metadata"]["annotations"].items()
    assert spec["nodeSelector"] == EVERYTHING["nodeSelector"]
    assert spec["securityContext"]["supplementalGroups"] == EVERYTHING["gpu"]["groups"]
    assert container["image"].endswith(":1.10")
    assert container["resources"]["limits"] == {"amd.com/gpu": "1", "memory": "16Gi"}
    assert full_release.get("configmaps/mqa-config")["data"] == {
        "caches.toml": EVERYTHING["configFile"],
        "tuning.json": EVERYTHING["tuningTable"],
    }
    (dashboard,) = full_release.get("configmaps/mqa-dashboard")["data"].values()
    assert json.loads(dashboard) == DASHBOARD
    claim = full_release.get("persistentvolumeclaims/kernels-mqa-1")["spec"]
    assert (claim["storageClassName"], claim["resources"]["requests"]) == (
        "fast",
        {"storage": "2Gi"},
    )


def test_a_pod_has_time_to_start_and_to_drain(full_release):
    spec = full_release.pod()["spec"]
    startup = spec["containers"][0]["startupProbe"]
    assert startup["periodSeconds"] * startup["failureThreshold"] >= EVERYTHING["startupSeconds"]
    assert spec["terminationGracePeriodSeconds"] > EVERYTHING["server"]["drain-seconds"] + 10


def test_a_pod_writes_only_to_its_volumes_and_gets_no_service_variables(full_release):
    container, _ = (spec := full_release.pod()["spec"])["containers"]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert not spec["enableServiceLinks"]
    env = {each["name"]: each["value"] for each in container["env"]}
    writable = tuple(m["mountPath"] for m in container["volumeMounts"] if not m.get("readOnly"))
    assert all(env[name].startswith(writable) for name in ("HOME", "TRITON_CACHE_DIR"))


def test_the_budget_and_the_policy_cover_the_pods(full_release):
    def budget():
        return full_release.get("poddisruptionbudgets/mqa", "apis/policy/v1")["status"]

    eventually(lambda: (budget()["expectedPods"], budget()["desiredHealthy"]) == (2, 1))
    policy = full_release.get("networkpolicies/mqa", "apis/networking.k8s.io/v1")["spec"]
    pod = full_release.pod()
    assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    ports = {p["name"]: p["containerPort"] for c in pod["spec"]["containers"] for p in c["ports"]}
    peers = {ports[p["port"]]: rule["from"] for rule in policy["ingress"] for p in rule["ports"]}
    given, scheduler = EVERYTHING["networkPolicy"], EVERYTHING["scheduler"]
    assert peers == {
        50051: given["clients"],
        50052: given["clients"],
        9464: given["scrapers"],
        8000: scheduler["ingress"][0]["from"],
    }
    assert policy["egress"] == scheduler["egress"]


def test_an_upgrade_keeps_the_secrets_and_replaces_pods_only_for_a_new_config(release):
    release.apply(values=MUTUAL | {"configFile": "version = 1"})
    before, first = secrets_of(release), release.pod()["metadata"]
    release.apply(values=MUTUAL | {"configFile": "version = 1", "replicas": 2})
    revision = "controller-revision-hash"
    assert release.pod(1)["metadata"]["labels"][revision] == first["labels"][revision]

    release.apply(values=MUTUAL | {"configFile": "version = 1 # changed"})
    eventually(lambda: release.pod()["metadata"]["uid"] != first["uid"])
    assert secrets_of(release) == before


def test_secrets_are_renewed_one_at_a_time(cluster, release):
    def renewed_by(values=MUTUAL, delete=None):
        before = secrets_of(release)
        if delete:
            cluster.call("DELETE", release.path(f"secrets/mqa-{delete}"))
        release.apply(values=values)
        return changed(before, secrets_of(release))

    release.apply(values=MUTUAL)
    own = {"stringData": {"token": "first-0123456789abcdef\nsecond-0123456789abcdef"}}
    cluster.call("PATCH", release.path("secrets/mqa-token"), own)
    assert renewed_by(delete="tls") == {"tls"}
    assert release.secret("mqa-token")["token"].decode() == own["stringData"]["token"]
    assert renewed_by(delete="ca") == {"ca", "tls", "client"}
    assert renewed_by(MUTUAL | {"clusterDomain": "other.test"}) == {"tls"}
