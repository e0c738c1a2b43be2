"""Forecasts as they are saved, and the solver against trying everything."""

import itertools
from datetime import datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest

import hsgd
from hsgd.cli.main import main
from hsgd.power import forecasts, titles
from tests.sites.site_jobs import Job

HOUR = timedelta(hours=1)
#: Across the night on which Berlin's clocks went back.
TIMES = pd.date_range("2020-10-24", periods=60, freq="h", tz="UTC")
BERLIN = TIMES.tz_convert("Europe/Berlin")
VALUES = np.random.default_rng(0).uniform(20, 1500, 60).round(1)
CLEAN = pd.Series(VALUES, TIMES)


def lines(row, times=TIMES, head="Time,Carbon Intensity"):
    return "\n".join([head, *(row(*each) for each in zip(times, VALUES, strict=True))]) + "\n"


def iso(time, value):
    return f"{time:%Y-%m-%d %H:%M:%S},{value}"


def beside_utc(time, value):
    return f"{time:%Y-%m-%d %H:%M},{iso(time.tz_convert('UTC'), value)}"


def german(value):
    return f"{value:,.1f}".translate(str.maketrans(",.", ".,"))


FILES = {
    "plain": (lines(iso), {}),
    "no header": (lines(iso, head=""), {}),
    "title, mark and footer": ("\ufeffGrid data\n\n" + lines(iso) + "\nSource: us\n", {}),
    "newest first": ("t,v\n" + "\n".join(lines(iso).splitlines()[:0:-1]), {}),
    "joined": (lines(iso) + lines(iso), {}),
    "offsets": (lines(lambda t, v: f"{v}\t{t.isoformat()}", BERLIN, "co2\twhen"), {}),
    "local": (lines(iso, BERLIN), {"zone": "Europe/Berlin"}),
    "spans": (
        lines(
            lambda t, v: f"{t:%d.%m.%Y %H:%M} - {t + HOUR:%d.%m.%Y %H:%M};{german(v)};DE",
            BERLIN,
            "MTU (CET/CEST);Wert;Zone",
        ),
        {},
    ),
    "American": (lines(lambda t, v: f'{t:%m/%d/%Y},{t:%I:%M %p},"{v:,}"', head="Day,Hour,g"), {}),
    "seconds": (lines(lambda t, v: f"{t.timestamp():.0f},7,{v}", head="ts,id,intensity"), {}),
    "chosen": (lines(lambda t, v: f"{iso(t, v)},1", head="t,Direct,LCA"), {"column": "direct"}),
    "pounds": (lines(lambda t, v: iso(t, v / 0.45359237), head="t,MOER (lbs/MWh)"), {}),
    "a share": (lines(lambda t, v: f"{iso(t, 1)},{v}", head="t,Low carbon %,gCO₂eq/kWh"), {}),
    "named zone": (lines(iso, BERLIN, "Time (Europe/Berlin),g"), {}),
    "abbreviated zone": (lines(iso, BERLIN, "time_cet,g"), {}),
    "zone after each": (lines(lambda t, v: f"{t:%Y-%m-%d %H:%M %Z},{v}", BERLIN), {}),
    "zone in one word": (lines(iso, BERLIN, "TimeCET,g"), {}),
    "offset given": (lines(iso, TIMES + 2 * HOUR, "Time (UTC+2),g"), {"zone": "UTC+2"}),
    "local first": (lines(beside_utc, BERLIN, "HourDK,HourUTC,CO2"), {}),
    "local chosen": (
        lines(beside_utc, BERLIN, "HourDK,HourUTC,CO2"),
        {"zone": "Europe/Berlin", "time": "hourdk"},
    ),
    "issued first": (lines(lambda t, v: f"{t - 24 * HOUR},{iso(t, v)}", head="issued_at,t,g"), {}),
    "ends": (lines(iso, TIMES + HOUR, "Interval Ending,g"), {}),
    "end first": (lines(lambda t, v: f"{t + HOUR},{iso(t, v)}", head="end,start,g"), {}),
    "hours from one": (lines(lambda t, v: f"{t:%F},{t.hour + 1},{v}", head="Date,Hour,g"), {}),
    "24:00": (lines(lambda t, v: f"{t:%F},{t.hour + 1}:00,{v}", head="Date,Hour Ending,g"), {}),
}


@pytest.mark.parametrize("name", FILES)
def test_every_spelling_gives_the_same_forecast(name, tmp_path):
    text, options = FILES[name]
    (path := tmp_path / "a.csv").write_text(text, newline="\r\n")
    found = forecasts.read(path, *map(options.get, ("column", "zone", "time")))
    assert found.times.tolist() == [each.timestamp() for each in TIMES] and found.unit == "g CO2"
    np.testing.assert_allclose(found.values, VALUES)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (lines(iso, BERLIN), "several values for 2020-10-25 02:00.*zone="),
        (lines(iso, head="Time (local),g"), "give their zone"),
        (lines(iso, head="Time (PT),g"), "give their zone"),
        (lines(iso, head="Time (Eastern Time),g"), "give their zone"),
        (lines(iso, head="New York time,g"), "give their zone"),
        (lines(iso, head="HourDK,g"), "give their zone"),
        (lines(iso, head="Time (UK),g"), "give their zone"),
        (lines(beside_utc, BERLIN, "a,b,g"), "time=NAME, among 'a', 'b'"),
        (lines(lambda t, v: iso(t, v).replace(".", ",")), "two uses of the comma"),
        (lines(lambda t, v: f"{t:%F},{t.hour + 1},{v}", head="Date,Period,co2"), "times of day"),
        (lines(iso, head="datetime_beginning_ept,g"), "give their zone"),
        (lines(lambda t, v: f"{iso(t, v)},PDT", head="t,g,Time Zone"), "give their zone"),
        (lines(iso, head="t,intensity per MWh"), "no mass or currency"),
        (lines(iso).replace(f",{VALUES[5]}", ",-9999"), "no values from 2020-10-24 05:00"),
        (lines(iso).replace(f",{VALUES[5]}", ",-1"), "line 7 .*below zero"),
        (lines(lambda t, v: f"{iso(t, v)},1", head="t,a,b"), "column=NAME, among 'a', 'b'"),
        (lines(lambda t, v: f"{t:%Y-%m-%d %H:%M};1,234", head="t;v"), "decimal comma"),
        (lines(iso).replace("10-24 05", "10-44 05"), "line 7"),
        (lines(iso).replace(f",{VALUES[5]}", ",12x"), "line 7"),
        (lines(iso).replace(f",{VALUES[5]}", ",n/a"), "no values from 2020-10-24 05:00.*60min"),
        ("t,v\n01/02/2020 00:00,1\n01/02/2020 01:00,2\n", "day or the month first"),
        ("t,v\n43983.0,1\n43983.5,2\n", "no rows with both a time"),
        ("", "no rows with both a time"),
    ],
)
def test_what_is_ambiguous_is_named(text, shown, tmp_path):
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match=f"oslo's forecast, .*{shown}"):
        hsgd.plan_hours({"oslo": hsgd.SiteForecast(path, speed=1, kilowatts=1)}, 1, 10 * HOUR)


@pytest.mark.parametrize(
    ("title", "unit", "factor"),
    [
        ("co2_lbs_mwh", "g CO2", 0.45359237),
        ("co2_kg_kwh", "g CO2", 1e3),
        ("kg CO2 eq/kWh", "g CO2", 1e3),
        ("t CO2-e/MWh", "g CO2", 1e3),
        ("CO2/kWh", "g CO2", 1),
        ("EUR per MWh", "EUR", 1e-3),
        ("price_eur_per_mwh", "EUR", 1e-3),
        ("Preis [€/MWh]", "EUR", 1e-3),
        ("NOK/kWh", "NOK", 1),
        ("Price (ct/kWh)", "cents", 1),
        ("LMP", "in price", 1),
    ],
)
def test_units_come_from_the_header(title, unit, factor):
    assert titles.unit_in(title) == (unit, pytest.approx(factor))


@pytest.mark.parametrize(
    "title",
    [
        "Time",
        "Datetime (UTC)",
        "Date (DD/MM/YYYY HH:MM)",
        "Time (AM/PM)",
        "SETTLEMENT_DATE",
        "Interval Start",
        "Greenwich Mean Time (GMT)",
    ],
)
def test_a_title_that_names_no_other_zone_means_utc(title):
    assert titles.zone_in(title) == "UTC"


def cheapest_of_all(costs, speeds, work, quorum, shortest):
    needed = int(np.ceil(work / sum(speeds)))
    rows = [
        row
        for row in itertools.product((0, 1), repeat=costs.shape[1])
        if all(len(list(e)) >= min(shortest, needed) for on, e in itertools.groupby(row) if on)
    ]
    runs = np.array(list(itertools.product(rows, repeat=len(costs))))
    done, present = runs.sum(2) @ speeds, runs.sum(1)
    valid = (work <= done) & ((present == 0) | (present >= quorum)).all(1)
    valid &= (done <= needed * sum(speeds)) | (costs >= 0).all()
    return runs[valid], (runs[valid] * costs).sum((1, 2)).min()


@pytest.mark.parametrize("seed", range(24))
def test_the_solver_matches_brute_force(seed):
    random = np.random.default_rng(seed)
    count = 1 + seed % 3
    slots = 12 // count + (count == 3)
    rates = random.uniform(-30 if seed % 4 == 0 else 0, 100, (count, slots))
    speeds, power = random.integers(1, 5, (2, count))
    work = random.integers(1, speeds.sum() * slots + 1)
    quorum, shortest = int(random.integers(1, count + 1)), int(random.integers(1, 4))
    sites = {
        str(at): hsgd.SiteForecast(pd.Series(row, TIMES[:slots]), speed=int(v), kilowatts=int(p))
        for at, (row, v, p) in enumerate(zip(rates, speeds, power, strict=True))
    }
    found = hsgd.plan_hours(
        sites, 3600 * int(work), slots * HOUR, quorum=quorum, shortest=shortest * HOUR
    )
    valid, least = cheapest_of_all(rates * power[:, None], speeds, work, quorum, shortest)
    assert found.cost == pytest.approx(least) and found.cost <= found.cost_at_once + 1e-9
    runs = [
        [any(a <= t < b for a, b in own) for t in TIMES[:slots]] for own in found.hours.values()
    ]
    assert (valid == runs).all((1, 2)).any() and not found.gap


def test_the_command(tmp_path, capsys):
    (fine := tmp_path / "fine.csv").write_text(lines(iso))
    CLEAN.resample("15min").ffill().drop(TIMES[3]).add(5).to_csv(other := tmp_path / "b.csv")
    job = f"schedule --site a {fine} 1k 500W --site b {other} 1k 0.5 --work 7.2M --fill-gaps 15min"
    assert main([*job.split(), "--deadline=2d", f"--out={tmp_path}/h.json"]) == 0
    best = TIMES[VALUES[:48].argmin()]
    assert hsgd.Timetable.load(tmp_path / "h.json").hours["a"] == [(best, best + HOUR)]
    saving = 1 - (2 * VALUES[:48].min() + 5) / (2 * VALUES[0] + 5)
    printed = capsys.readouterr().out
    assert f"{saving:.1%} less" in printed and (tmp_path / "h.png").exists()
    assert "times from 'Time', in UTC" in printed and "These hours are past" in printed
    for flags, shown in {
        "--deadline=9d": "must cover the 216 hours",
        "--deadline=2h --work=1B": "need 138.9 hours",
        "--deadline=2d --quorum=3": "quorum of 3",
        "--deadline=2d --slot=1s": "limit",
        "--deadline=2019-01-01": "no whole slot",
        "--deadline=02/06/2020": "expected a time, as in",
        "--deadline=soon": "as in 90min",
    }.items():
        assert main([*job.split(), *flags.split()]) == 2
        assert shown in capsys.readouterr().err


def test_hours_are_half_open_and_end_with_the_timetable():
    def at(seconds):
        return datetime.fromtimestamp(seconds, timezone.utc)

    hours = hsgd.Timetable({"a": [(at(1), at(3))], "b": [(at(4), at(6))]})
    assert [t for t in range(8) if hours.allows("a", t)] == [1, 2, 6, 7]


def test_a_job_on_a_finished_run_does_not_wait_for_its_hours(tmp_path):
    first = Job(tmp_path, "a", [hsgd.Level(2)], quorum=1)
    final = first.finish(4)
    first.optimizer.close()
    requeued, answers = Job(tmp_path, "a", [hsgd.Level(2)], quorum=1), [False, True, True]
    hsgd.Pauses(requeued.optimizer, signal=answers.pop)
    assert answers == [False, True] and requeued.finish().equal(final)
    requeued.optimizer.close()
