"""Plans for slow links, and the automatic mode on them."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import hsgd
from hsgd import Auto, FlatSpectrum, Level, Network, Simulator, Workload
from hsgd.cli.flags import build_parser
from hsgd.cli.levels import levels_from
from hsgd.cli.main import main
from tests.helpers import flat, moves, wrap

WORK = Workload(step_seconds=0.5, parameters=10**9, tensors=[10**7] * 100, steps=1000)


def link(rho, size=4e9, step=0.5):
    return Network(Network.regular([2, 2], [1e12, size / (rho * step)], [0, step / 10]).tiers, 0)


@pytest.mark.parametrize(("rho", "codec", "bits"), [(60, "int2", 2.127), (600, "int2", 2.127)])
def test_a_slow_link_is_hidden(rho, codec, bits):
    plan = hsgd.plan(link(rho), WORK)
    last, wire = plan.levels[-1], rho * bits / 32
    assert (last.compress, last.fragments, last.scale_inner) == (codec, 4, True)
    assert isinstance(last.outer_optimizer, FlatSpectrum)
    assert last.overlap_steps >= wire / 4 and last.period <= max(1.35 * wire, 20)
    assert plan.utilisation > 0.97
    assert plan.total_seconds == pytest.approx(1000 * plan.step_seconds + rho / 2, abs=0.2)


def test_a_flat_spectrum_is_planned_only_where_it_is_known_to_suit():
    others = [{"inner": "other"}, {"matrices": 0.1}, {"divergence": [0, 50]}]
    plans = [hsgd.plan(link(600), replace(WORK, **each)) for each in others]
    plans += [hsgd.plan(link(0.5), WORK), hsgd.plan(link(600), WORK, options=["compress"])]
    assert [each.levels[-1].outer_optimizer for each in plans] == [None] * 5
    assert hsgd.plan(link(600), replace(WORK, tensors=())).levels[-1].fragments == 1


def test_a_short_run_suffers_more_from_the_same_levels():
    levels = hsgd.plan(link(600), WORK).levels
    short, long = (
        hsgd.plan(link(600), replace(WORK, steps=n), levels=levels) for n in (1000, 10**5)
    )
    assert 1 < long.slowdown < short.slowdown


def test_through_a_store_the_combiner_shortens_the_period_of_many_sites(capsys):
    def period(sites, through):
        flags = f"--tree {sites} --speed 100Mbit --step-ms 500 --parameters 1B --coding-ns 0.05"
        assert main(["plan", *flags.split(), "--through", through]) == 0
        return int(capsys.readouterr().out.partition("[Level(")[2].partition(",")[0])

    assert period(2, "store") <= period(8, "combiner") < 0.8 * period(8, "store")


def test_an_overlap_that_may_not_pay_is_explained_in_plain_figures():
    usual, long = (str(hsgd.plan(link(rho), WORK)) for rho in (600, 60_000))
    assert "try both" in long and "try both" not in usual and "e+0" not in long


def test_the_command_prices_given_levels_and_runs_no_code(capsys, tmp_path):
    flags = [
        "plan",
        *[
            "--tree",
            "2",
            "--megabits",
            "8",
            "--step-ms",
            "1000",
            "--parameters",
            "1e6",
            "--steps",
            "60",
        ],
    ]
    assert main([*flags, "--levels", "[hsgd.Level(4)]"]) == 0
    said = capsys.readouterr().out
    assert "2 s a step, 50% of it" in said and "60 steps: 2.07 minutes" in said
    assert "rank: 0 MB" in said and "own choice" in said and "How far to trust" in said
    assert main([*flags, "--levels", "Level(4, compress=TopK(0.5), outer_optimizer='flat')"]) == 0
    assert (
        "or 4.00 times the model" in capsys.readouterr().out
    )  # anchor, momentum, residual and gradient
    for text in (f"[open('{tmp_path}/x', 'w')]", "[Level(", "[Level(2, group_size=1), Level(4)]"):
        assert main([*flags, "--levels", text]) == 2
    assert not list(tmp_path.iterdir())


def test_trains_flags_give_the_new_options():
    words = "--top-k 0.1 --flat-spectrum --outer-lr 0.9 --overlap-steps 2 --eager --adaptive-rate"
    words += " --residual-in-model --local-aggregate median --workers 2 --groups 1 -I 5"
    inner, last = levels_from(build_parser().parse_args(["train", *words.split()]))
    switches = dict.fromkeys(["eager", "adaptive_rate", "residual_in_model"], True)
    chosen = {"compress": hsgd.TopK(0.1), "outer_optimizer": FlatSpectrum(lr=0.9)}
    assert inner.options == {"aggregate": "median"}
    assert last == Level(50, overlap_steps=2, **chosen, **switches)


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, 64), *(nn.Linear(64, 64) for _ in range(4)), nn.Linear(64, 1)
    ).double()


SIZE = sum(each.nbytes for each in perceptron().parameters())
SLOW = Auto(network=link(1200, SIZE), step_seconds=0.5)


def batch(worker, step):
    return moves(worker, step, 32).view(8, 4) + 1


def loss(outputs, _=None):
    return (outputs - 1).square().mean()


def automatically(group, folder):
    def build():
        model = perceptron()
        return model, wrap(group, torch.optim.AdamW(model.parameters()), SLOW, model=model)

    model, optimizer = build()
    for step in range(40):
        optimizer.zero_grad()
        loss(model(batch(group.rank(), step))).backward()
        optimizer.step()
        if step == 38:
            sent = optimizer.traffic()[-1].bytes_sent
            hsgd.save(folder, model, optimizer)
            hsgd.load(folder, *(pair := build()))
            model, optimizer = pair
    return flat(model.parameters()), sent


@pytest.mark.slow
def test_the_automatic_mode_sends_no_whole_model_and_survives_a_checkpoint(ranks, tmp_path):
    sim = Simulator(perceptron(), loss, torch.optim.AdamW, SLOW, 4)
    for step in range(40):
        sim.step(torch.stack([batch(worker, step) for worker in range(4)]))
    assert sim.hierarchy.levels[-1].compress == "int2"
    for worker, (values, sent) in enumerate(ranks(4, automatically, tmp_path)):
        torch.testing.assert_close(values, flat(sim.worker_model(worker).parameters()))
        assert sent < SIZE / 20


def changed_lazily(group):
    """No step is taken after the change, so the next rounds must bring all to the old mean."""
    model = perceptron()
    before = [Level(1, group_size=2), Level(4, compress="sign")]
    optimizer = wrap(group, model.parameters(), before, lr=0.05, model=model)
    for step in range(6):
        optimizer.zero_grad()
        loss(model(batch(group.rank(), step))).backward()
        optimizer.step()
    own, sent = flat(model.parameters()), optimizer.traffic()[-1].bytes_sent
    optimizer.run.switch([before[0], Level(2, compress=hsgd.TopK(1), fragments=2)], lazily=True)
    repaid, sent = flat(model.parameters()), optimizer.traffic()[-1].bytes_sent - sent
    optimizer.zero_grad()
    for _ in range(2):
        optimizer.step()
    return own, repaid, sent, flat(model.parameters())


def test_a_planners_change_of_levels_passes_the_anchor_on(ranks):
    own, repaid, sent, after = zip(*ranks(4, changed_lazily), strict=True)
    assert not torch.allclose(repaid[0], repaid[2]) and not torch.allclose(own[0], repaid[0])
    assert max(sent) < SIZE / 100
    torch.testing.assert_close(after, [sum(repaid) / 4] * 4)
