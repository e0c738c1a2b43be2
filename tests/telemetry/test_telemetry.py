"""The monitor, its log, and the report."""

import json
import re
import shutil
import sys
import time
import types
from html.parser import HTMLParser

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import hsgd
from hsgd import Level, Monitor
from hsgd.cli.main import main
from hsgd.telemetry import energy
from hsgd.telemetry.findings import stragglers, totals_of
from hsgd.telemetry.run import read_run
from tests.helpers import PAIRS, communication, flat, wrap
from tests.testbed import sites_or_skip

HOSTILE = '<script>alert(1)</script>"><img src=x> $\\frac$'


@pytest.fixture(autouse=True)
def no_meter(monkeypatch, tmp_path):
    monkeypatch.setattr(energy, "POWERCAP", tmp_path / "powercap")


def perceptron(width=16):
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, width), torch.nn.ReLU(), torch.nn.Linear(width, width)
    return torch.nn.Sequential(*layers)


def step(model, optimizer, inputs=None):
    optimizer.zero_grad()
    loss = model(torch.ones(4, 8) if inputs is None else inputs).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def watched(group, directory):
    """Worker 1 waits for its data, and worker 2 computes slowly."""
    rank, model = group.rank(), perceptron()
    model[1].register_forward_hook(lambda *_: time.sleep(0.05 if rank == 2 else 0.01))
    optimizer = wrap(group, model.parameters(), lr=0.01, model=model)
    monitor = Monitor(optimizer, directory, watts=100, carbon_intensity=360, divergence_every=4)
    monitor.journal.about["host"] = HOSTILE
    calls = []
    for _ in range(32):
        time.sleep(0.04 * (rank == 1))
        if optimizer.steps < 8:
            sent = optimizer.traffic()  # The profiler does not see neighbours' own sockets.
            by_gloo = communication(lambda: step(model, optimizer, torch.ones(4, 8) * rank))
            calls.append(bool(by_gloo) or optimizer.traffic() != sent)
        else:
            monitor.log(**{"loss": step(model, optimizer, torch.ones(4, 8) * rank), HOSTILE: 1})
    optimizer.finish()
    metrics, traffic = monitor.metrics(), optimizer.traffic()
    optimizer.close()
    return calls, metrics, traffic


@pytest.fixture(scope="module")
def run(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "<b>first"
    return folder, ranks(4, watched, folder)


def test_steps_with_no_round_stay_silent(run):
    assert [calls for calls, *_ in run[1]] == [[False, True] * 4] * 4


def test_time_goes_to_the_phase_in_which_it_was_spent(run):
    """Sleeps give lower bounds, which a busy machine cannot break."""
    usual, starved, slow, _ = (metrics for _, metrics, _ in run[1])
    assert starved["seconds/data"] >= 0.039 and slow["seconds/compute"] >= 0.05
    assert usual["seconds/peers"] > usual["seconds/data"] and usual["seconds/communication"] > 0
    rows = read_run(run[0]).workers[0].steps
    assert rows[:, 0].tolist() == list(range(1, 33))
    assert rows[1:, 2:].sum() == pytest.approx(rows[-1, 1] - rows[0, 1], abs=1e-3)
    assert not rows[::2, 4:].any()


def test_totals_agree_with_torchs_counter_and_the_stated_figures(run):
    folder, results = run
    with FlopCounterMode(display=False) as counter:
        perceptron()(torch.ones(4, 8)).sum().backward()
    totals, metrics = totals_of(read_run(folder)), results[0][1]
    assert totals.flops == 4 * metrics["flops"] == 4 * 32 * counter.get_total_flops()
    assert totals.rounds == [9, 9]  # finish() attends one more of each
    assert totals.sent == [sum(t[at].bytes_sent for *_, t in results) for at in (0, 1)]
    assert totals.evaluation == sum(e.measuring_bytes_sent for *_, t in results for e in t) > 0
    sent = *totals.sent, totals.evaluation
    assert totals.co2_grams == pytest.approx(totals.joules / 1e4)
    assert totals.density == pytest.approx(totals.flops / sum(sent) / (totals.joules / 128))
    assert metrics["estimated_joules"] >= 100 * 32 * 0.05 and "joules" not in metrics
    assert json.loads(json.dumps(metrics)) == metrics


def test_divergence_is_that_at_the_common_point(run):
    gradients = []
    for rank in range(4):
        (model := perceptron())(torch.ones(4, 8) * rank).square().mean().backward()
        gradients.append(flat(each.grad for each in model.parameters()).double())
    sites = torch.stack(gradients).unflatten(0, (2, 2))
    first, second, *_ = read_run(run[0]).events("divergence")
    assert (first["step"], second["step"]) == (0, 4)
    assert first["upward"] == pytest.approx(
        sites.mean(1).var(0, correction=0).sum().item(), rel=1e-4
    )
    assert first["downward"] == pytest.approx(sites.var(1, correction=0).sum().item() / 2, rel=1e-4)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_keeps_names_as_text(run, tmp_path):
    killed, released = tmp_path / "killed", tmp_path / "released.jsonl"
    killed.mkdir()
    for log in run[0].glob("*.jsonl"):
        (killed / log.name).write_bytes(log.read_bytes()[: -40 if log.name != "log-3.jsonl" else 9])
    released.write_text(
        '{"event": "run", "seconds": 0, "format": "hsgd-run", "version": 1, "metric": "accuracy"}\n'
        '{"event": "training", "seconds": 1.5, "step": 50, "loss": null}\n'
        '{"event": "evaluation", "seconds": 2, "step": 50, "value": 0.625}\n'
    )
    assert main(["report", *map(str, (run[0], killed, released, "-o", tmp_path / "a.html"))]) == 0
    page = Page(tmp_path / "a.html")
    assert not page.tags & {"script", "link"} and HOSTILE in page.text
    assert "<b>first" not in (tmp_path / "a.html").read_text()
    assert len(page.sources) >= 8 and all(each.startswith("data:") for each in page.sources)
    for words in ("<b>first", "upward", "downward", "density", "(estimate)", "0.625", "Straggler"):
        assert words in page.text


def test_a_plan_comes_from_the_log(run, capsys):
    assert main(["plan", str(run[0])]) == 0
    assert re.search(r"levels = \[Level\(\d+, group_size=2.*Level\(\d+", capsys.readouterr().out)


def write_run(folder, phases_of, steps=200):
    for worker in range(4):
        first = {"event": "run", "seconds": 0, "format": "hsgd-run", "version": 1, "worker": worker}
        records = [first]
        for at in range(1, steps + 1):
            compute, data = phases_of(worker, at)
            phases = {"compute": compute, "data": data, "peers": 0, "communication": 0}
            records.append({"event": "step", "step": at, "seconds": at, **phases})
        lines = (json.dumps(each) + "\n" for each in records)
        (folder / f"log-{worker}.jsonl").write_text("".join(lines))
    return read_run(folder)


def test_stragglers_are_named_with_their_cause_and_stretch(tmp_path):
    def phases(worker, at):
        return 1 + 0.5 * (worker == 3), 4 * (worker == 1 and 100 < at <= 140)

    found = stragglers(write_run(tmp_path, phases))
    assert [(each.worker, each.cause, each.stretch) for each in found] == [
        (1, "waiting for data", (101, 140)),
        (3, "computing", None),
    ]
    assert (
        stragglers(write_run(tmp_path, lambda worker, at: (1 + 9 * (at == 50 * worker), 0))) == []
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{broken", "line 202, is not JSON"),
        ('{"event": "step"}', "lacks or mistypes"),
        ("[]", "202"),
    ],
)
def test_a_damaged_log_is_named(tmp_path, capsys, line, message):
    write_run(tmp_path, lambda *_: (1, 0))
    with (tmp_path / "log-2.jsonl").open("a") as log:
        print(line, file=log)
    assert main(["report", str(tmp_path)]) == 2
    error = capsys.readouterr().err
    assert message in error and "log-2.jsonl" in error


def test_a_resumed_run_replaces_its_lost_steps_and_a_foreign_file_is_left_alone(tmp_path):
    for steps in (7, 6):
        optimizer = wrap(None, (model := perceptron()).parameters(), [Level(2)], 0.01, model=model)
        monitor = Monitor(optimizer, tmp_path)
        if steps == 6:
            hsgd.load(tmp_path, model, optimizer)
        for batch in monitor.batches([None] * (steps - optimizer.steps)):
            step(model, optimizer, batch)
            if optimizer.steps == 3:
                hsgd.save(tmp_path, model, optimizer)
        optimizer.close()
    assert read_run(tmp_path).workers[0].steps[:, 0].tolist() == [1, 2, 3, 4, 5, 6]
    (tmp_path / "log.jsonl").write_text("notes of mine")
    with pytest.raises(ValueError, match="is not JSON"):
        Monitor(optimizer, tmp_path)


def test_a_second_run_in_a_folder_is_shown_without_the_first(run, tmp_path):
    shutil.copytree(run[0], tmp_path, dirs_exist_ok=True)
    optimizer = wrap(None, (model := perceptron()).parameters(), [Level(2)], 0.01, model=model)
    monitor = Monitor(optimizer, tmp_path)
    for _ in range(4):
        monitor.log({"a/b": step(model, optimizer)})
    assert monitor.metrics()["utilisation"] == monitor.metrics()["utilisation"]
    optimizer.close()
    second = read_run(tmp_path)
    assert (len(second.ranks), len(second.events("levels")), len(second.curve("a/b"))) == (1, 1, 4)
    assert (totals_of(second).steps, totals_of(second).rounds) == (4, [2])


def test_a_closures_flops_count_once_and_logged_tensors_keep_their_values(tmp_path):
    optimizer = wrap(None, (model := perceptron()).parameters(), [Level(2)], 0.01, model=model)
    monitor, count = Monitor(optimizer, tmp_path), torch.zeros(())
    for _ in range(4):
        optimizer.step(lambda: model(torch.ones(4, 8)).sum().backward())
        monitor.log(count=count.add_(1))
    assert monitor.metrics()["flops"] == 4 * 2 * 4 * (2 * 8 * 16 + 3 * 16 * 16)
    assert read_run(tmp_path).curve("count")[:, 2].tolist() == [1, 2, 3, 4]
    with pytest.raises(TypeError, match="both must be one number"):
        monitor.log(both=torch.ones(2).numpy())


def regrouped(group):
    optimizer = wrap(group, (model := perceptron()).parameters(), lr=0.01, model=model)
    for _ in range(12):
        step(model, optimizer)
    monitor = Monitor(optimizer, divergence_every=None)
    optimizer.set_levels([Level(2, groups=[[0, 2], [1, 3]]), Level(4)])
    return [monitor.metrics()[f"bytes/level_{at}"] for at in (0, 1)]


def test_new_groups_do_not_move_past_bytes_to_other_levels(ranks):
    one_model = sum(each.nbytes for each in perceptron().parameters())
    assert all(0 < sent < one_model for each in ranks(4, regrouped) for sent in each)


def test_watching_changes_no_result_and_recompiles_nothing():
    results, graphs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for watch in (False, True):
        torch.compiler.reset()
        model = perceptron()
        optimizer = wrap(None, model.parameters(), [Level(2)], 0.01, model=model)
        compiled, monitor = torch.compile(model, backend=backend), watch and Monitor(optimizer)
        for _ in range(5):
            step(compiled, optimizer)
        results.append(flat(model.parameters()))
    assert torch.equal(*results) and len(graphs) == 2 and monitor.metrics()["flops"] > 0


def profiled(group, directory):
    optimizer = wrap(group, (model := perceptron()).parameters(), lr=0.01, model=model)
    monitor = Monitor(optimizer, directory, tensorboard=group.rank() == 0)
    with torch.profiler.profile() as profile:
        for batch in monitor.batches([None] * 4):
            monitor.log(loss=step(model, optimizer, batch))
    optimizer.close()
    return {each.name for each in profile.events() if each.name.startswith("hsgd")}


def test_the_profiler_and_tensorboard_see_it(ranks, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    names = (
        "round, level 0",
        "round, level 1",
        "waiting for peers",
        "waiting for data",
        "divergence",
    )
    assert ranks(4, profiled, tmp_path)[0] == {f"hsgd: {name}" for name in names}
    board = EventAccumulator(str(tmp_path / "rank-0")).Reload()
    assert [each.step for each in board.Scalars("loss")] == [1, 2, 3, 4]
    assert board.Scalars("rounds/level_1")[-1].value == 1


def test_rapl_is_read_across_a_wrap_and_nvml_by_uuid(tmp_path, monkeypatch):
    for zone, name in (("0", "package-0"), ("0:0", "core"), ("1", "package-1")):
        (folder := energy.POWERCAP / f"intel-rapl:{zone}").mkdir(parents=True)
        for file, text in (("name", name), ("energy_uj", 9e6), ("max_energy_range_uj", 10e6)):
            (folder / file).write_text(f"{text if file == 'name' else int(text)}\n")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    meter = energy.find_meter(torch.device("cpu"), watts=5)
    for counter in energy.POWERCAP.glob("*/energy_uj"):
        counter.write_text("2000000")
    assert (meter.source, meter.read()) == ("RAPL", 3)
    assert energy.find_meter(torch.device("xpu"), watts=5).source == energy.ESTIMATE
    assert energy.find_meter(torch.device("mps"), watts=None) is None

    assert energy.find_meter(torch.device("cuda"), watts=None) is None or torch.cuda.is_available()
    nvml = types.SimpleNamespace(
        nvmlInit=int,
        nvmlDeviceGetHandleByUUID={"GPU-abc": 7}.get,
        nvmlDeviceGetTotalEnergyConsumption={7: 4500}.get,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(uuid="abc")
    )
    assert energy.find_meter(torch.device("cuda"), watts=5).read() == 4.5


_running = {}


def sending(steps):
    if not _running:
        model = perceptron(width=700)
        levels = [PAIRS[0], Level(4, compress="int8", overlap_steps=1)]
        optimizer = wrap(dist.group.WORLD, model.parameters(), levels, 0.001, model=model)
        _running.update(model=model, optimizer=optimizer, monitor=Monitor(optimizer))
    for _ in range(steps):
        step(_running["model"], _running["optimizer"])
    return _running["monitor"].metrics()["bytes/level_1"]


def test_bytes_are_within_2_percent_of_the_interfaces_counters():
    with sites_or_skip(2) as sites, sites.workers([0, 0, 1, 1]) as pool:
        pool.run(sending, 0, timeout=60)
        before = sum(sites.bytes_sent())
        counted = sum(pool.run(sending, 13, timeout=60))
        assert counted == pytest.approx(sum(sites.bytes_sent()) - before, rel=0.02)
