"""Searching the live objects for what a script has not handed over."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from hsgd.optimizer import finding
from hsgd.optimizer.live import instances_of


def test_instances_of_subclasses_are_found_once_each():
    class Base: ...

    class Left(Base): ...

    class Right(Base): ...

    class Both(Left, Right): ...

    made = [Base(), Left(), Both()]
    assert sorted(map(id, instances_of(Base))) == sorted(map(id, made))
    assert instances_of(Base, lambda kind: kind is Both) == [made[2]]


def test_a_search_does_not_break_a_thread_that_is_filling_a_tuple():
    model = nn.BatchNorm1d(2)
    optimizer = torch.optim.SGD(model.parameters())
    searching = True

    def fill():
        while searching:
            assert len(tuple(time.sleep(0) for _ in range(30))) == 30

    usual = sys.getswitchinterval()
    with ThreadPoolExecutor(1) as pool:
        filling = pool.submit(fill)
        try:
            sys.setswitchinterval(1e-5)
            found = [finding.owner_of_buffers(optimizer, None)[0] for _ in range(5)]
        finally:
            searching = False
            sys.setswitchinterval(usual)
        filling.result(timeout=30)
    assert found == [model] * 5
