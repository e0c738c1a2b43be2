"""`hsgd report` and `hsgd plan` on runs across sites whose truth is known."""

import html
import re
from dataclasses import asdict

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hsgd
from hsgd import Hierarchy, Level
from hsgd.cli.main import main
from hsgd.run import metrics
from hsgd.sites.reading import open_run
from hsgd.telemetry import charts
from hsgd.telemetry.log import RunLog
from hsgd.telemetry.rounds import Measured
from tests.sites.site_jobs import at_once
from tests.telemetry.logging_sites import LoggingSite, row


@pytest.fixture(autouse=True)
def drawn(monkeypatch):
    """The charts, in order. Turning them into SVG would take most of the tests' time."""
    figures = []
    monkeypatch.setattr(charts, "_svg", lambda figure: figures.append(figure.axes[0]) or b"")
    return figures


def write_log(folder, site, rows, levels=None, workers=1, run="one", events=()):
    (folder / site).mkdir()
    about = {"workers": workers, "values": 10**6, "model_bytes": 4 * 10**6, "inner": "adam"}
    log = RunLog(folder / site / "log.jsonl", worker=0, site=site, run=run, **about)
    stored = Hierarchy(levels or [Level(10)], workers).as_json()
    log.write("levels", step=0, levels=stored, weights=[1] * workers, reason=None)
    for each in rows:
        log.write("round", row=asdict(each))
    for event, fields in events:
        log.write(event, **fields)
    log.close()
    return str(folder / site)


def rounds(sites=2, slowest="b", first=1, last=20, loss=1.0, more=None, **seconds):
    fields = {"sites": sites, "slowest": slowest, "seconds": seconds} | (more or {})
    return [row(at, loss, 1 / sites, **fields) for at in range(first, last + 1)]


def page_of(tmp_path, *runs):
    assert main(["report", *map(str, runs), "--out", str(tmp_path / "page.html")]) == 0
    return (tmp_path / "page.html").read_text()


def verdicts(page):
    found = re.findall('<div class="verdict">(.*?)</div>', page, re.DOTALL)
    return [html.unescape(re.sub("<[^>]*>", "", each)) for each in found]


def scalars(folder, name):
    return [
        (each.step, each.value) for each in EventAccumulator(str(folder)).Reload().Scalars(name)
    ]


def test_four_logs_are_one_run_and_a_late_site_begins_late(tmp_path, drawn):
    def site(name, first, loss):
        alone = rounds(3, last=10, loss=loss, compute=1.0) if first == 1 else []
        return write_log(tmp_path, name, alone + rounds(4, first=11, loss=loss, compute=1.0))

    logs = [site("a", 1, 1.0), site("b", 1, 2.0), site("c", 1, 3.0), site("late", 11, 6.0)]
    assert len(verdicts(page_of(tmp_path, *logs))) == 1
    (by_steps,), (by_time,), (a, _, _, late) = (axes.lines for axes in drawn[:3])
    assert by_steps.get_xydata()[[0, -1]].tolist() == [[10, 2], [200, 3]]
    assert by_time.get_xdata()[[0, -1]].tolist() == [1, 20]
    assert (a.get_xdata()[0], late.get_xdata()[0]) == (1, 11)
    other = write_log(tmp_path, "other", rounds(compute=1.0), run="another")
    assert len(verdicts(page_of(tmp_path, *logs, other))) == 2


@pytest.mark.parametrize("given", ["ab", "a"])
def test_waiting_for_a_slow_site_is_not_the_links_fault(tmp_path, given):
    write_log(tmp_path, "a", rounds(compute=1.0, across=2.1, round=2.1, ahead=2.0))
    write_log(tmp_path, "b", rounds(compute=3.0, across=0.1, round=0.1))
    (verdict,) = verdicts(page_of(tmp_path, *(tmp_path / site for site in given)))
    assert "limited by a slow site." in verdict and "waiting is for site b." in verdict
    assert "overlap_steps" not in verdict


def test_an_earlier_releases_log_shows_a_slow_site_by_its_lateness(tmp_path):
    events = []
    for step in range(1, 101):
        seconds = {"compute": 0.1, "data": 0, "peers": 0, "communication": 2.1 * (step % 10 == 0)}
        events.append(("step", {"step": step, **seconds}))
        if step % 10 == 0:
            record = {"round": step // 10 - 1, "lateness": {"a": 0, "b": 2.0}, "refused": {}}
            events.append(("sites", {"step": step, **record}))
    (verdict,) = verdicts(page_of(tmp_path, write_log(tmp_path, "a", [], events=events)))
    assert "limited by a slow site." in verdict and "65% waiting" in verdict


def test_a_grace_for_a_dead_site_is_not_the_links_fault(tmp_path):
    usual = rounds(1, "a", last=19, compute=1.0, across=0.1, round=0.1)
    grace = rounds(1, "b", first=20, compute=1.0, across=30.1, round=30.1, absent=30.0)
    (verdict,) = verdicts(page_of(tmp_path, write_log(tmp_path, "a", usual + grace)))
    assert "waiting is for site b." in verdict and "shorter grace" in verdict


@pytest.mark.parametrize(
    ("overlap", "round_", "blocked", "code"),
    [
        (0, 0.58, 0.58, "Level(20, overlap_steps=7, ...)"),
        (10, 0.58, 0.5, "Level(40, overlap_steps=10, ...)"),
        (10, 1.98, 0.98, "Level(25, overlap_steps=24, ...)"),
    ],
)
def test_the_advice_never_shortens_an_overlap(tmp_path, overlap, round_, blocked, code):
    levels, own = (
        [Level(20, overlap_steps=overlap)],
        rounds(compute=1.0, across=blocked, round=round_),
    )
    (verdict,) = verdicts(page_of(tmp_path, write_log(tmp_path, "a", own, levels)))
    assert "limited by the link." in verdict and verdict.endswith(code)


def test_a_rewinds_abandoned_rounds_are_grey_and_set_no_scale(tmp_path, drawn):
    steps = [10, 20, 30, 40, 30, 40]
    own = [row(at, 1e9 if at in (3, 4) else 1 / at, 0.5, n) for at, n in enumerate(steps, 1)]
    page_of(tmp_path, *(write_log(tmp_path, site, own) for site in "ab"))
    kept, abandoned = drawn[0].lines
    assert kept.get_xydata().tolist() == [[10, 1], [20, 1 / 2], [30, 1 / 5], [40, 1 / 6]]
    assert abandoned.get_xdata().tolist() == [30, 40] and drawn[0].get_ylim()[1] < 2


@pytest.mark.slow
def test_a_store_is_one_run_on_the_page_and_in_tensorboard(tmp_path, monkeypatch, drawn):
    store, odd = tmp_path / "store", {"<script>\ud800": 1e300}
    a, b = (LoggingSite(store, name, tmp_path / name, level=2, quorum=2) for name in "ab")
    at_once(lambda: a.end(4, float, **odd), lambda: b.end(4, lambda step: step + 2.0))
    a.optimizer.close(), b.optimizer.close()
    metrics.log(*open_run(store), 1, held_out=0.25)
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert main(["report", f"file://{store}"]) == 0
    page, board = (tmp_path / "report.html").read_text(), tmp_path / "report.tensorboard" / "store"
    assert len(verdicts(page)) == 1 and "<script>" not in page and "&lt;script&gt;" in page
    assert scalars(board, "loss") == [(2, 2.5), (4, 4.5)] and len([*board.glob("events*")]) == 1
    assert scalars(board, "evaluated/held_out") == [(2, 0.25)]
    assert scalars(board / "sites" / "b", "loss") == [(2, 3.5), (4, 5.5)]
    from_store = drawn[0].lines[0].get_xydata()
    drawn.clear()
    assert main(["report", "a", "b", "--tensorboard", "elsewhere"]) == 0
    assert np.array_equal(drawn[0].lines[0].get_xydata(), from_store)
    assert scalars(next((tmp_path / "elsewhere").iterdir()), "loss") == [(2, 2.5), (4, 4.5)]


def test_a_store_with_no_metrics_or_no_run_says_so(tmp_path, capsys):
    LoggingSite(tmp_path / "store", "a").optimizer.close()
    assert "No site has published" in page_of(tmp_path, tmp_path / "store")
    assert main(["plan", str(tmp_path / "store")]) == 2
    assert main(["report", f"file://{tmp_path}"]) == 2
    assert re.search("has published a round.*\n.*holds no run", capsys.readouterr().err)


@pytest.mark.parametrize("workers", [1, 4])
def test_the_plan_has_the_runs_sites_link_and_divergence(tmp_path, capsys, workers):
    levels, inside = [Level(5), Level(10)][workers == 1 :], [0.0] * (workers > 1)
    more = {"divergence": Measured(0, [*inside, 3 + 1.5 * (2 / 3) / workers], 1.0)}
    own = rounds(3, compute=1.0, across=7.0, round=7.0, ahead=5.0, more=more)
    log = write_log(tmp_path, "a", own, levels, workers)
    assert main(["plan", log]) == 0
    said = capsys.readouterr().out
    assert f"for {3 * workers} workers at 3 sites like a" in said and "nothing to" not in said
    assert "Divergence is 3 times the noise" in said and "correct_drift" not in said
    planned = eval(re.search("levels = (.*)", said)[1], vars(hsgd))
    assert len(Hierarchy(planned, workers).levels) == len(levels)
    assert main(["plan", log, "--levels", "[Level(10)]"]) == 0
    assert "a round takes 2 s, as long as 20" in capsys.readouterr().out


def test_the_page_lists_the_runs_history(tmp_path, monkeypatch):
    monkeypatch.setattr("hsgd.cli.report.has_tensorboard", lambda: False)
    site, run = LoggingSite(tmp_path / "store", "a", level=2), hsgd.Run(tmp_path / "store")
    site.train(2, float)
    site.optimizer.close()
    run.rewind(0), run.evict("a")
    page = page_of(tmp_path, tmp_path / "store")
    orders = re.findall(r"UTC</td><td>(\d+)</td><td>([^<]*)", page)
    assert orders == [("2", "rewind to round 0"), ("3", "evict a")] and "are grey" in page
    assert main(["report", str(tmp_path / "store"), "--tensorboard", str(tmp_path)]) == 2
