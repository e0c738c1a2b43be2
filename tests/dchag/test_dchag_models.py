"""Whole models: their losses, and training them in parallel under H-SGD."""

import copy
import math

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from experiments.benchmarks.dchag import cost as dchag_cost
from hsgd import DivergenceTracker, dchag
from hsgd.dchag.head import to_images, to_patches
from tests import reference
from tests.helpers import flat, rows_of, wrap

TREE, STEPS, LR, CLIP = [[([0, 1], 2), ([2, 3], 2)], [([0, 1, 2, 3], 4)]], 5, 0.1, 0.2


def build(task, mesh=None, recompute=False, **options):
    torch.manual_seed(0)
    options.setdefault("form", "folded")  # "auto" would take the plain form at these sizes
    aggregator = dchag.ChannelAggregator(7, 2, 8, 2, partitions=2, process_group=mesh, **options)
    encoder = dchag.Transformer(8, 1, 2, dropout=0.2, recompute=recompute)
    if task == "mae":
        return dchag.MaskedAutoencoder(
            aggregator, encoder, dchag.Transformer(4, 1, 2), (2, 3)
        ).double()
    if task == "forecast":
        return dchag.Forecaster(aggregator, encoder, (2, 3)).double()
    return dchag.Classifier(aggregator, encoder, (2, 3), 3).double()


def loss_of(model, worker, step):
    torch.manual_seed(100 * worker + step)  # for the data, the dropout and the masks
    fields = torch.randn(2, 3, 7, 4, 6, dtype=torch.float64)
    fields[:, 0, 5, :2] = torch.nan
    now, later = fields[:, :, model.aggregator.local_channels]
    if isinstance(model, dchag.MaskedAutoencoder):
        return model(now).loss
    if isinstance(model, dchag.Forecaster):
        weights = dchag.latitude_weights(torch.tensor([0.0, 30, 60, 80]))
        return model.loss(model(now, torch.tensor([1, 2, 3])), later, weights)
    return torch.nn.functional.cross_entropy(model(now), torch.tensor([0, 1, 2]))


def in_one_process(task, workers, tree, options):
    model, gradients = build(task, form="plain", **options), {}

    def gradient(worker, step, values):
        vector_to_parameters(torch.from_numpy(values), model.parameters())
        model.zero_grad()
        loss_of(model, worker, step).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        gradients[worker] = flat(each.grad for each in model.parameters()).numpy()
        return gradients[worker]

    start = parameters_to_vector(copy.deepcopy(model).parameters()).detach().numpy()
    history = reference.trajectory(start, gradient, LR, tree, [1] * workers, STEPS)
    return history[-1], reference.divergence(list(gradients.values()), tree, [1] * workers)[0]


def on_eight_ranks(_, task, shape, options):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("worker", "fsdp", "channel"))
    model = build(task, mesh["channel"], recompute=True, **options)
    dchag.tensor_parallel(model, mesh["channel"])
    if shape[1] > 1:
        dchag.fully_sharded(model, mesh["fsdp"])
    inner = torch.optim.SGD(dchag.parameter_groups(model), LR, foreach=True)
    optimizer = wrap(mesh.get_group("worker"), inner, model=model)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        loss_of(model, optimizer.worker, step).backward()
        dchag.clip_grad_norm_(model, CLIP)
        optimizer.step()
    state = dchag.full_state_dict(model)
    return optimizer.worker, state, DivergenceTracker(optimizer).measure().levels


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "shape", "options"),
    [
        ("mae", (4, 1, 2), {}),
        ("forecast", (4, 1, 2), {"exact": True}),
        ("classify", (4, 1, 2), {"kind": "linear"}),
        ("mae", (4, 2, 1), {}),
        ("mae", (2, 2, 2), {}),
    ],
    ids=str,
)
def test_eight_ranks_under_hsgd_match_one_process(ranks, task, shape, options):
    workers = shape[0]
    tree = TREE if workers == 4 else [[([0, 1], 2)], [([0, 1], 4)]]
    models, divergence = in_one_process(task, workers, tree, options)
    names, first_of_worker = list(dict(build(task, **options).named_parameters())), {}
    for worker, state, levels in ranks(8, on_eight_ranks, task, shape, options):
        weights = flat(state[name] for name in names)
        np.testing.assert_allclose(weights, models[worker], atol=1e-9)
        np.testing.assert_allclose(levels, divergence, atol=1e-9)
        # Replicated weights stay identical on a worker's ranks, with dropout and masking on.
        assert torch.equal(weights, first_of_worker.setdefault(worker, weights))


def test_the_autoencoder_is_scored_on_hidden_patches_that_it_cannot_see():
    model, images = build("mae").eval(), torch.randn(1, 7, 4, 6, dtype=torch.float64)
    order = torch.tensor([[4, 1, 0, 2, 3, 5]])
    result = model(images, order)
    hidden = [
        images[0, :, y : y + 2, x : x + 2].flatten(1) for y, x in [(0, 0), (0, 4), (2, 0), (2, 4)]
    ]
    assert result.loss.item() == pytest.approx(
        (result.pixels[0] - torch.stack(hidden)).square().mean().item()
    )
    images[..., :2] += 9  # only hidden patches
    assert torch.equal(model(images, order).pixels, result.pixels)


def test_forecasts_depend_on_the_lead_and_errors_on_the_latitude():
    model, fields = build("forecast").eval(), torch.randn(1, 7, 4, 6, dtype=torch.float64)
    assert not torch.allclose(model(fields, torch.tensor([1])), model(fields, torch.tensor([2])))
    target = torch.tensor([[1.0, torch.nan], [2.0, 2.0]]).view(1, 1, 2, 2)
    weights = dchag.latitude_weights(torch.tensor([0.0, 60.0]))
    assert model.loss(torch.zeros_like(target), target, weights).item() == pytest.approx(5 / 2)
    assert torch.equal(to_images(to_patches(fields, 2), 4, 6), fields)


@pytest.mark.slow
def test_the_cost_benchmark_gives_a_figure_for_each_target(tmp_path, capsys):
    dchag_cost.main(["--quick", "--out", str(tmp_path)])
    assert (tmp_path / "figures" / "dchag_cost.png").exists()
    rows = rows_of(capsys.readouterr().out).items()
    measured = {name: float(row[0]) for name, row in rows if row[-1] in ("met", "MISSED")}
    assert all(map(math.isfinite, measured.values()))
    errors = [each for name, each in measured.items() if "held-out error above" in name]
    assert errors and min(map(abs, errors)) < 1  # "exact" computes the baseline's function
