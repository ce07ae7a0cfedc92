"""A Kubernetes control plane. It has no kubelet, so pods are admitted and placed, and never run."""

import json
import secrets
import ssl
from base64 import b64decode, b64encode
from contextlib import ExitStack, contextmanager
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import trustme

from tests.deploy.chart import Helm
from tests.deploy.programs import eventually, free_ports, running


class Cluster:
    def __init__(self, folder, url, token):
        self.helm = Helm(folder)
        self._url, self._token = url, token
        tls = ssl.create_default_context(cafile=folder / "ca.crt")
        self._opener = build_opener(ProxyHandler({}), HTTPSHandler(context=tls))

    def call(self, method, path, body=None):
        form = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": form}
        data = body and json.dumps(body).encode()
        request = Request(self._url + path, data, headers, method=method)
        with self._opener.open(request, timeout=30) as response:
            return response.read()

    def get(self, path):
        return json.loads(self.call("GET", path))


class Release:
    """The release `mqa`, in a new namespace that admits only restricted pods."""

    def __init__(self, cluster):
        self.cluster, self.namespace = cluster, f"test-{secrets.token_hex(4)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": self.namespace, "labels": labels}
        cluster.call("POST", "/api/v1/namespaces", {"metadata": metadata})

    def apply(self, **settings):
        flags = ("--install", f"--namespace={self.namespace}")
        return self.cluster.helm.run("upgrade", *flags, "mqa", **settings)

    def path(self, resource, api="api/v1"):
        return f"/{api}/namespaces/{self.namespace}/{resource}"

    def get(self, resource, api="api/v1"):
        return self.cluster.get(self.path(resource, api))

    def pod(self, number=0):
        return eventually(lambda: self.get(f"pods/mqa-{number}"))

    def secret(self, name):
        return {key: b64decode(text) for key, text in self.get(f"secrets/{name}")["data"].items()}

    def create_secret(self, name, files):
        data = {key: b64encode(content).decode() for key, content in files.items()}
        self.cluster.call("POST", self.path("secrets"), {"metadata": {"name": name}, "data": data})


@contextmanager
def running_cluster(folder):
    etcd, peer, api = free_ports(3)
    etcd_url, peer_url = f"http://127.0.0.1:{etcd}", f"http://127.0.0.1:{peer}"
    url, token = f"https://127.0.0.1:{api}", secrets.token_hex(16)
    _write_credentials(folder, url, token)
    etcd_flags = {
        "listen-client-urls": etcd_url,
        "advertise-client-urls": etcd_url,
        "listen-peer-urls": peer_url,
        "initial-advertise-peer-urls": peer_url,
        "initial-cluster": f"default={peer_url}",
    }
    api_flags = {
        "etcd-servers": etcd_url,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": api,
        "endpoint-reconciler-type": "none",
        "service-cluster-ip-range": "192.0.2.0/24",
        "tls-cert-file": "tls.crt",
        "tls-private-key-file": "tls.key",
        "token-auth-file": "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": url,
        "service-account-key-file": "tls.key",
        "service-account-signing-key-file": "tls.key",
        # No kubelet would lift a new node's not-ready taint.
        "disable-admission-plugins": "TaintNodesByCondition",
    }
    member = {"kubeconfig": "kubeconfig", "secure-port": 0, "leader-elect": "false"}
    controllers = {"controllers": "statefulset,serviceaccount,disruption"}
    with ExitStack() as stack:
        stack.enter_context(running(folder, "etcd", etcd_flags))
        stack.enter_context(running(folder, "kube-apiserver", api_flags))
        cluster = Cluster(folder, url, token)
        eventually(lambda: cluster.call("GET", "/readyz"))
        stack.enter_context(running(folder, "kube-controller-manager", member | controllers))
        stack.enter_context(running(folder, "kube-scheduler", member))
        _add_prerequisites(cluster)
        yield cluster


def _write_credentials(folder, url, token):
    authority = trustme.CA(key_type=trustme.KeyType.RSA)
    identity = authority.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
    authority.cert_pem.write_to_path(folder / "ca.crt")
    identity.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    identity.private_key_pem.write_to_path(folder / "tls.key")
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    kubeconfig = {
        "clusters": [
            {"name": "own", "cluster": {"server": url, "certificate-authority": "ca.crt"}}
        ],
        "users": [{"name": "own", "user": {"token": token}}],
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        "current-context": "own",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))


def _add_prerequisites(cluster):
    """What everything.yaml refers to. The Prometheus Operator's kinds take any fields."""
    runtime = {"metadata": {"name": "gpu"}, "handler": "gpu"}
    cluster.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", runtime)
    priority = {"metadata": {"name": "serving"}, "value": 1000}
    cluster.call("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", priority)
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind in ("ServiceMonitor", "PrometheusRule"):
        group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        cluster.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
