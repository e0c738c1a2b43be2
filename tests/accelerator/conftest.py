import functools

import pytest

from hsgd.launch import LocalWorkers
from tests.accelerator import runtime, stand_in
from tests.accelerator.cases import WORKERS


def with_a_fresh_record(function, args):
    runtime.reset(WORKERS)
    return function(*args)


@pytest.fixture(scope="package")
def on_stand_in():
    """Runs ``function(*args)`` on four ranks that have the stand-in, and returns their results.

    All tests here share those processes, which are restarted only after a failure.
    """
    pools = []

    def run(function, *args):
        if not pools or pools[-1].closed:
            prepare = functools.partial(stand_in.install, devices=WORKERS)
            pools.append(LocalWorkers(WORKERS, prepare=prepare, import_once=True))
        return pools[-1].run(with_a_fresh_record, function, args, timeout=150)

    yield run
    for pool in pools:
        pool.close()
