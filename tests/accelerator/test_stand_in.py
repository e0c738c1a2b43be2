"""The stand-in refuses what a GPU would, so that the tests on it can fail."""

import torch

from tests.accelerator import runtime
from tests.accelerator.runtime import KIND
from tests.helpers import outcome


def refusals():
    there, here = torch.ones(3, device=KIND), torch.ones(3)
    runtime.state.has_float64 = False
    actions = {
        "same device": lambda: there + here,
        "written": lambda: here.sum().add_(there.sum()),
        "indices": lambda: here[there.long()],
        "generator": lambda: there.normal_(generator=torch.Generator()),
        "numpy": there.numpy,
        "float64": there.double,
    }
    return {name: type(outcome(action)).__name__ for name, action in actions.items()}


def test_it_refuses_mixed_devices_and_numpy(on_stand_in):
    expected = dict.fromkeys(["same device", "written", "indices", "generator"], "RuntimeError")
    assert on_stand_in(refusals)[0] == expected | {"numpy": "TypeError", "float64": "TypeError"}


def written_through_a_view():
    values = torch.zeros(2, 2, device=KIND)
    values[1].add_(torch.tensor(3.0))
    row, waits_before_reading = values[torch.tensor([1])], runtime.state.waits
    return row.tolist(), waits_before_reading, runtime.state.waits


def test_it_takes_numbers_and_indices_from_the_cpu_and_notes_when_the_host_waits(on_stand_in):
    row, before, after = on_stand_in(written_through_a_view)[0]
    assert row == [[3, 3]] and after == before + 1


def product_under(allow_tf32):
    values = torch.full((1, 1), 1 + 2**-12, device=KIND)
    torch.backends.cuda.matmul.allow_tf32 = allow_tf32
    return (values @ torch.ones_like(values)).item()


def test_it_rounds_products_under_tf32(on_stand_in):
    assert [on_stand_in(product_under, each)[0] for each in (True, False)] == [1, 1 + 2**-12]
