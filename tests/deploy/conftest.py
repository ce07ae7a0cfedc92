import pytest

from tests.deploy.chart import EVERYTHING, Helm
from tests.deploy.cluster import Release, running_cluster


@pytest.fixture
def helm(tmp_path):
    return Helm(tmp_path)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def release(cluster):
    return Release(cluster)


@pytest.fixture(scope="session")
def full_release(cluster):
    """With every option on. Tests leave it as it is."""
    release = Release(cluster)
    release.apply(values=EVERYTHING)
    return release
