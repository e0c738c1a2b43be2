import os
import signal
from collections import Counter
from multiprocessing import forkserver

import pytest
from hypothesis import HealthCheck, Phase, settings

from hsgd.launch import LocalWorkers

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking would restart the ranks again and again
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=25)
settings.load_profile("seeded")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# A shell ignores SIGINT in background jobs, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    later = Counter()
    for item in reversed(items):
        if sampled := item.get_closest_marker("sampled"):
            if later[item.function] % sampled.args[0]:
                item.add_marker(pytest.mark.slow)
            later[item.function] += 1


@pytest.fixture(scope="session", autouse=True)
def shared_by_all_workers(request, tmp_path_factory):
    """A data cache of our own, and a fork server that spares each worker the tests' imports."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    modules = {e.module.__name__ for e in request.session.items if isinstance(e, pytest.Function)}
    forkserver.set_forkserver_preload(["torch._dynamo", "hsgd.cli.train", *sorted(modules)])
    forkserver.ensure_running()


@pytest.fixture(autouse=True)
def torch_is_left_as_it_was():
    from tests.helpers import require_no_dispatch_mode

    yield
    require_no_dispatch_mode()


class Ranks:
    """Eight real gloo ranks, shared by all tests and restarted only after a failure."""

    size = 8

    def __init__(self):
        self._pool = None

    def __call__(self, workers, function, *args):
        """Run ``function(group, *args)`` on the first ``workers`` ranks."""
        from tests.helpers import run_in_group

        if self._pool is None or self._pool.closed:
            self._pool = LocalWorkers(self.size, import_once=True)
        return self._pool.run(run_in_group, workers, function, args, timeout=150)[:workers]

    def close(self):
        if self._pool is not None:
            self._pool.close()


@pytest.fixture(scope="session")
def ranks():
    runner = Ranks()
    yield runner
    runner.close()


def whole_world(size):
    """Trainers take all ranks for their own, so they get a pool of the size that they need."""
    pools = []

    def call(*args):
        if not pools or pools[-1].closed:
            pools.append(LocalWorkers(size, import_once=True))
        return pools[-1].run(*args, timeout=200)

    yield call
    pools[-1].close()


@pytest.fixture(scope="session")
def pair():
    yield from whole_world(2)


@pytest.fixture(scope="module")
def four():
    yield from whole_world(4)
