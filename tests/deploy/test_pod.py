"""A real server, started as the cluster's pod says."""

import json

import numpy as np
import pytest
import trustme

from mqa_client import Client, Tls, Unauthenticated, Unavailable
from tests.deploy.chart import EVERYTHING
from tests.deploy.pods import PodProcess
from tests.service.support import index_call, keys_with_logits

PROBES = ("startupProbe", "readinessProbe", "livenessProbe")


@pytest.fixture(scope="module")
def pod(full_release, tmp_path_factory):
    with PodProcess(full_release, tmp_path_factory.mktemp("pod")) as process:
        process.wait_for("serving")
        yield process


@pytest.fixture
def connect(pod, full_release, tmp_path):
    """With what the generated Secrets give a client, less the parts named in `without`."""
    files = full_release.secret("mqa-client") | full_release.secret("mqa-token")
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)

    def connect(host="mqa-0.mqa.{}.svc", without=(), lane=False):
        path = {name: None if name in without else tmp_path / name for name in files}
        name = host.format(full_release.namespace)
        identity = {"cert_file": path["tls.crt"], "key_file": path["tls.key"]}
        tls = Tls(ca_file=path["ca.crt"], server_name=name, **identity)
        return Client(pod.address, token_file=path["token"], tls=tls, retries=0, lane=lane)

    return connect


def test_the_probes_pass(pod):
    assert [pod.probe(name) for name in PROBES] == [200] * 3


def test_the_flags_the_config_file_and_the_tuning_table_take_effect(connect):
    with connect() as client:
        limits = client.info().limits
        cache = client.index_cache("index")
        cache.write(layer=0, keys=keys_with_logits(1, 2, 4), slots=[0, 1, 2])
        result = cache.logits(**index_call())
    assert (result.logits.tolist(), result.split_kv) == ([[1, 2, 4]], 7)
    for flag, value in EVERYTHING["server"].items():
        if flag.startswith("max-"):
            assert getattr(limits, flag.replace("-", "_")) == value


def test_the_config_file_and_the_tuning_table_serve_a_sparse_layer(connect):
    with connect() as client:
        assert client.compressor_cache("state").info.spec.ratio == 4
        latent, call = client.latent_cache("latent"), index_call(lens=[128])
        latent.write(layer=0, keys=np.full((128, 576), 7.0), slots=range(128))
        call |= {"index_q": call["q"], "q": np.zeros((1, 8, 576)), "softmax_scale": 0.1}
        result = latent.select_attend(client.index_cache("index"), **call, k=128)
    np.testing.assert_allclose(result.output, 7, rtol=1e-6)
    assert result.split_kv == 2


def test_a_tcp_lane_works_with_the_generated_secrets(connect):
    with connect(lane="tcp") as client:
        cache = client.index_cache("index")
        cache.write(layer=0, keys=keys_with_logits(1, 2, 4), slots=[0, 1, 2])
        assert cache.logits(**index_call()).logits.tolist() == [[1, 2, 4]]


def test_the_scheduler_reaches_its_server_through_shared_memory(pod):
    assert json.loads(pod.run_scheduler())["path"] == "lane"


def test_without_mutual_tls_the_scheduler_gets_the_authority_and_no_key(release, tmp_path):
    release.apply(values={"scheduler": EVERYTHING["scheduler"], "server": {"device": "cpu"}})
    with PodProcess(release, tmp_path) as pod:
        assert json.loads(pod.run_scheduler())["path"] == "lane"
    assert [path.name for path in (tmp_path / "etc/mqa/client").iterdir()] == ["ca.crt"]


@pytest.mark.parametrize(
    "host", ["mqa-0.mqa.{}", "mqa-1.mqa.{}.svc", "mqa-63.mqa.{}.svc.cluster.test"]
)
def test_the_certificate_covers_every_pods_name(connect, host):
    with connect(host) as client:
        assert client.info().device == "cpu"


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"without": ["token"]}, Unauthenticated),
        ({"without": ["tls.crt", "tls.key"]}, Unavailable),
        ({"host": "other-0.other.{}.svc"}, Unavailable),
    ],
)
def test_a_client_needs_the_token_a_certificate_and_the_right_name(connect, settings, error):
    with connect(**settings) as client, pytest.raises(error):
        client.info()


def test_existing_secrets_are_used_and_none_is_generated(release, tmp_path):
    token, authority = "own-0123456789abcdef", trustme.CA()
    identity = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    pems = {"tls.crt": identity.cert_chain_pems[0], "tls.key": identity.private_key_pem}
    release.create_secret("own-tls", {name: pem.bytes() for name, pem in pems.items()})
    release.create_secret("own-token", {"token": token.encode()})
    access = {"token": {"existingSecret": "own-token"}, "tls": {"existingSecret": "own-tls"}}
    release.apply(gpu="nvidia", values={"access": access, "server": {"device": "cpu"}})

    names = [secret["metadata"]["name"] for secret in release.get("secrets")["items"]]
    assert not [name for name in names if name.startswith("mqa-")]
    with PodProcess(release, tmp_path) as pod:
        with Client(pod.address, token=token, tls=Tls(ca_file=tmp_path / "ca.crt")) as client:
            assert client.list_caches() == []
        pod.terminate()
        assert pod.wait(pod.pod["spec"]["terminationGracePeriodSeconds"]) == 0
