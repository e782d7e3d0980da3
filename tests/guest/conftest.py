import pytest

from tests.guest import shop
from tests.guest.support import PATIENT, start_worker


@pytest.fixture(scope="module")
def make_shop(make_module_cluster):
    """`make_shop(**settings)`: a cluster whose client has the shop's tasks, with no worker yet."""

    def make(**settings):
        cluster = make_module_cluster(**PATIENT, **settings)
        shop.add_tasks(cluster.app)
        return cluster

    return make


@pytest.fixture(scope="module")
def _running_shop(make_shop):
    cluster = make_shop()
    cluster.worker = start_worker(cluster, "shop")
    return cluster


@pytest.fixture
def host(_running_shop):
    """The shop, with a worker of one process. This process publishes as its web process does."""
    with shop.publishing():
        yield _running_shop
