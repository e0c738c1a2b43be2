"""The report's verdict on logs whose cause is known, and figures as people say them."""

import html
import re

import pytest
import torch

import hsgd
from hsgd import Hierarchy, Level
from hsgd.cli.main import main
from hsgd.telemetry.log import RunLog, log_name
from hsgd.telemetry.steps import PHASES
from tests.helpers import parameter, push, wrap

LEVELS = Hierarchy([Level(2, group_size=2), Level(10)], 4).as_json()


def page_of(folder, usual, slow=None):
    """Four workers take 100 steps. Each tuple has a step's seconds, by phase."""
    for worker in range(4):
        about = {"worker": worker, "workers": 4, "values": 10**6, "model_bytes": 4 * 10**6}
        log = RunLog(folder / log_name(worker), **about)
        phases = dict(zip(PHASES, slow if slow and worker == 3 else usual, strict=True))
        log.write("levels", step=0, levels=LEVELS, weights=[1] * 4, reason=None)
        for step in range(1, 101):
            log.write("step", step=step, **phases)
        log.write("values", step=100, values={"<b>accuracy": 0.75})
        log.write("evaluation", step=100, value=0.3, scores={"model": 0.3, "persistence": 0.57})
        sent = {"bytes": [0, 3 * 10**7], "measuring_bytes": [0, 10**7], "rounds": [40, 10]}
        rest = {"joules": None, "flops_per_step": None, "round_seconds": [1e-4, 10 * usual[3]]}
        log.write("usage", step=100, steps=100, **sent, **rest)
        log.close()
    assert main(["report", str(folder)]) == 0
    return (folder / "report.html").read_text()


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("usual", "slow", "limit", "advice"),
    [
        ((0.1, 0, 0, 0.4), None, "the link", "hsgd.HSGD(optimizer, [hsgd.Level("),
        ((0.1, 0.1, 0, 0.001), None, "its data loading", "num_workers"),
        ((0.1, 0, 0.2, 0.001), (0.3, 0, 0, 0.001), "a straggler", "BalancedBatches"),
        ((0.1, 0, 0.2, 0.001), (0.1, 0.2, 0, 0.001), "a straggler", "num_workers"),
        ((0.1, 0, 0, 0.002), None, "computing", "no other levels"),
    ],
)
def test_it_names_the_limit_and_a_remedy(tmp_path, usual, slow, limit, advice):
    page = html.unescape(page_of(tmp_path, usual, slow))
    assert f"limited by {limit}." in page and advice in page
    # Two links of a ring of four carry 1.5 models a step each.
    assert "sent 80.0 MB at the outermost level" in page and "1.2 GB, 15 times as much" in page


def test_the_table_has_what_was_logged_and_nothing_empty(tmp_path):
    page = page_of(tmp_path, (0.1, 0, 0, 0.4))
    rows = dict(re.findall(r"<tr><td>([^<]*)</td><td>([^<]*)</td></tr>", page))
    assert rows["last &lt;b&gt;accuracy"] == "0.75" and rows["baseline: persistence"] == "0.57"
    assert rows["traffic for evaluating and measuring"] == "40.0 MB"
    assert not {"energy", "waiting for data", "traffic, level 0", "training density"} & set(rows)
    code = html.unescape(re.search("<pre>(.*)</pre>", page)[1])
    levels = eval(re.search(r"\[.*\]", code)[0], {"hsgd": hsgd})
    assert Hierarchy(levels, 4).levels[-1].compress


def evaluates(group, folder):
    model = torch.nn.ParameterList([parameter(*[0.0] * 5000)])
    optimizer = wrap(group, model.parameters(), [Level(2)], model=model)
    hsgd.Monitor(optimizer, folder, divergence_every=None, flops=False)
    for _ in range(4):
        push(optimizer, model[0], group.rank())
        with optimizer.averaged():
            pass
    (traffic,) = optimizer.traffic()
    optimizer.close()
    return traffic.bytes_sent, traffic.measuring_bytes_sent


def test_evaluations_traffic_is_not_trainings(ranks, tmp_path):
    training, evaluation = map(sum, zip(*ranks(2, evaluates, tmp_path), strict=True))
    assert main(["report", str(tmp_path)]) == 0 and evaluation >= 0.9 * training
    assert f"{training / 1e3:.1f} kB in 2 rounds" in (tmp_path / "report.html").read_text()


def test_plan_takes_units_and_queries_the_order(capsys):
    def said(flags):
        assert main(["plan", "--tree", "8", "2", *flags.split()]) == 0
        return capsys.readouterr()

    plain = said("--parameters 1.3e9 --step-ms 500 --megabits 25000 100 --latency-ms 0 50")
    spoken = said("--parameters 1.3B --step-ms 0.5s --speed 100Mbit --latency-ms 50ms")
    assert set(plain.out.splitlines()) < set(spoken.out.splitlines()) and not spoken.err
    assert said("--parameters 1300M --step-ms 500 --speed 25Gbps 12.5MB/s --latency-ms 50") == plain
    assert "--megabits 25000 100" in said("--parameters 1B --step-ms 5 --speed 100M 25G").err
