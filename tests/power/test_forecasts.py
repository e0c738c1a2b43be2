"""Forecasts as they are published: each is read rightly, or refused with what to give."""

import tracemalloc
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import hsgd
from hsgd.power import reading, units, zones

HOUR = timedelta(hours=1)
#: Across the night on which Berlin's clocks went back.
TIMES = pd.date_range("2020-10-24", periods=60, freq="h", tz="UTC")
BERLIN = TIMES.tz_convert("Europe/Berlin")
VALUES = np.random.default_rng(0).uniform(20, 1500, 60).round(1)
STATED = "Time (UTC),g/kWh"


@pytest.fixture
def site(tmp_path):
    def written(text, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
        path.write_text(text, newline="\r\n")
        return hsgd.SiteForecast(path, speed=1, kilowatts=1, **options)

    return written


def seconds(times):
    return [time.timestamp() for time in times]


def lines(row, times=TIMES, head=STATED):
    return "\n".join([head, *(row(*each) for each in zip(times, VALUES, strict=True))]) + "\n"


def iso(time, value):
    return f"{time:%Y-%m-%d %H:%M:%S},{value}"


def beside_utc(time, value):
    return f"{time:%Y-%m-%d %H:%M},{iso(time.tz_convert('UTC'), value)}"


def german(value):
    return f"{value:,.1f}".translate(str.maketrans(",.", ".,"))


def span(time, value):
    return f"{time:%d.%m.%Y %H:%M} - {time + HOUR:%d.%m.%Y %H:%M};{german(value)};DE"


def hour_ending(time, value):
    return f"{time:%F},{time.hour + 1}:00,{value}"


UTC, IN_BERLIN, GRAMS = {"zone": "UTC"}, {"zone": "Europe/Berlin"}, {"unit": "g/kWh"}
FILES = {
    "plain": (lines(iso), {}),
    "nothing stated": (lines(iso, head="Time,Carbon Intensity"), UTC | GRAMS),
    "stated twice": (lines(iso), UTC | {"unit": "kg/MWh"}),
    "no header": (lines(iso, head=""), UTC | GRAMS),
    "only a title": (lines(iso, head="Grid data"), UTC | GRAMS),
    "title, mark and footer": ("\ufeffGrid data\n\n" + lines(iso) + "\nSource: us\n", {}),
    "dated title": ("Made,2020-10-23 10:00\n,,\n" + lines(iso), {}),
    "newest first": ("\n".join(["t,g/kWh", *lines(iso, BERLIN).splitlines()[:0:-1]]), IN_BERLIN),
    "joined": (2 * lines(iso, BERLIN, "t,g/kWh"), IN_BERLIN),
    "offsets": (lines(lambda t, v: f"{v}\t{t.isoformat()}", BERLIN, "g/kWh\twhen"), {}),
    "spans": (lines(span, BERLIN, "MTU (CET/CEST);g/kWh;Zone"), {}),
    "spans of clocks": (
        lines(lambda t, v: f"{t:%F},{t:%R} - {t + HOUR:%R},{v}", BERLIN, "Date,CET,g/kWh"),
        {},
    ),
    "from and to": (
        lines(lambda t, v: f"{t:%F},{t:%R},{t + HOUR:%R},{v}", head="Day,From,To,g/kWh"),
        UTC,
    ),
    "ends at 59": (lines(lambda t, v: f"{t},{t:%F %H}:59Z,{v}", head="start,end,g/kWh"), {}),
    "American": (
        lines(lambda t, v: f'{t:%m/%d/%Y},{t:%I:%M %p},"{v:,}"', head="Day,Hour,g/kWh"),
        UTC,
    ),
    "named months": (lines(lambda t, v: f"{t:%d %b %Y %R}|Zone 12|{v}", head="UTC|z|g/kWh"), {}),
    "seconds": (lines(lambda t, v: f"{t.timestamp():.0f},{v}", head="ts,g/kWh"), {}),
    "chosen": (
        lines(lambda t, v: f"{iso(t, v)},1", head="UTC,Direct,LCA"),
        GRAMS | {"column": "direct"},
    ),
    "by number": (lines(lambda t, v: f"{iso(t, 1)},{v}", head="UTC,g/kWh,g/kWh"), {"column": "3"}),
    "pounds": (lines(lambda t, v: iso(t, v / 0.45359237), head="UTC,MOER (lbs/MWh)"), {}),
    "WattTime": (
        lines(lambda t, v: f"{t},{v / 0.45359237}", head="point_time,value"),
        {"unit": "lbs/MWh"},
    ),
    "a share": (lines(lambda t, v: f"{iso(t, 1)},{v}", head="UTC,Low carbon %,gCO₂eq/kWh"), {}),
    "named zone": (lines(iso, BERLIN, "Time (Europe/Berlin),g/kWh"), {}),
    "zone in one word": (lines(iso, BERLIN, "TimeCET,g/kWh"), {}),
    "CET all year": (lines(iso, TIMES + HOUR, "TimeCET,g/kWh"), {"zone": "UTC+1"}),
    "zone after each": (lines(lambda t, v: f"{t:%F %R %Z},{v}", BERLIN, "t,g/kWh"), {}),
    "GMT and BST": (
        lines(lambda t, v: f"{t:%F %R %Z},{v}", TIMES.tz_convert("Europe/London"), "t,g/kWh"),
        {"zone": "Europe/London"},
    ),
    "column of zones": (lines(lambda t, v: f"{iso(t, v)},{t:%Z}", BERLIN, "t,g/kWh,Time Zone"), {}),
    "offset given": (lines(iso, TIMES + 2 * HOUR, "Time (UTC+2),g/kWh"), {"zone": "UTC+2"}),
    "local first": (lines(beside_utc, BERLIN, "HourDK,HourUTC,g/kWh"), {}),
    "local chosen": (
        lines(beside_utc, BERLIN, "HourDK,HourUTC,g/kWh"),
        IN_BERLIN | {"time": "hourdk"},
    ),
    "issued first": (
        lines(lambda t, v: f"{t - 24 * HOUR},{iso(t, v)}", head="issued_at,t,g/kWh"),
        UTC,
    ),
    "ends": (lines(iso, BERLIN + HOUR, "Interval Ending,g/kWh"), IN_BERLIN),
    "ends in capitals": (lines(iso, TIMES + HOUR, "INTERVALENDTIME_GMT,g/kWh"), {}),
    "row of units": (lines(iso, TIMES + HOUR, "End (UTC),Intensity\n-,g/kWh"), {}),
    "ends given": (lines(iso, TIMES + HOUR), {"stamps": "end"}),
    "end first": (lines(lambda t, v: f"{t + HOUR},{t},{v}", head="end,start,g/kWh"), {}),
    "hours from one": (lines(lambda t, v: f"{t:%F},{t.hour + 1},{v}", head="Date,Hour,g/kWh"), UTC),
    "24:00": (lines(hour_ending, head="Date,Time,g/kWh"), UTC),
    "ends at 00:00": (lines(lambda t, v: f"{t:%F},{t + HOUR:%R},{v}", head="Date,End,g/kWh"), UTC),
}


@pytest.mark.parametrize("name", FILES)
def test_every_spelling_gives_the_same_forecast(name, site):
    text, options = FILES[name]
    found = reading.forecast_of(site(text, **options))
    assert found.starts.tolist() == seconds(TIMES) and found.unit == "g CO2"
    np.testing.assert_allclose(found.ends, seconds(TIMES + HOUR), rtol=0, atol=60 * ("59" in name))
    np.testing.assert_allclose(found.values, VALUES)


ONE_DAY = f"{STATED}\n01/02/2020 00:00,1\n01/02/2020 01:00,2\n"
SUMMER = "t,g/kWh\n2020-07-01 00:00 EST,1\n2020-07-01 01:00 EST,2\n"
REFUSED = [
    (lines(iso, head="Time Stamp,g/kWh"), {}, "'Time Stamp', such as '2020-10-24 00:00:00'.*zone="),
    (lines(iso, head="t,value"), {}, "zone=.*; and 'value' does not state its whole unit.*unit="),
    (lines(iso), IN_BERLIN, "in UTC, and not in zone=Europe/Berlin"),
    (lines(iso, head="t,g/kWh"), {"zone": "Mars"}, "'Mars' is no time zone"),
    (lines(iso, head="t,g/kWh"), IN_BERLIN, "line 28 .*came twice"),
    (lines(iso, BERLIN, "t,g/kWh"), UTC, "several values for 2020-10-25 02:00.*zone="),
    (
        "t,g/kWh\n2020-03-29 01:00,1\n2020-03-29 02:00,2\n2020-03-29 03:00,2",
        IN_BERLIN,
        "line 3 .*skipped",
    ),
    (SUMMER, {}, "zone="),
    (SUMMER, {"zone": "America/New_York"}, "line 2 says EST"),
    (lines(lambda t, v: f"{iso(t, v)},PDT", head="t,g/kWh,Time Zone"), {}, "zone="),
    (
        lines(beside_utc, BERLIN, "a,b,g/kWh"),
        UTC,
        r"time=NAME, among 'a' \(2020-10-24 02:00\), 'b'",
    ),
    (lines(iso), {"time": "g/kWh"}, "time=NAME"),
    (lines(lambda t, v: iso(t, v).replace(".", ",")), {}, "two uses of the comma"),
    (lines(lambda t, v: f"{t:%F},{t.hour + 1},{v}", head="Date,Period,co2"), UTC, "times of day"),
    ("Date,Hour,g/kWh\n2020-06-01,7,1\n2020-06-01,8,2\n", UTC, "from 0 or from 1.*stamps="),
    (lines(iso).replace(f",{VALUES[5]}", ",-9999"), {}, "no values from 2020-10-24 05:00"),
    (lines(iso).replace(f",{VALUES[5]}", ",-1"), {}, "line 7 .*below zero"),
    (
        lines(lambda t, v: f"{iso(t, 3)},1", head="UTC,CO2,EUR/MWh"),
        {},
        r"column=NAME, among 'CO2' \(3\), 'EUR",
    ),
    (lines(lambda t, v: f"{iso(t, v)},1", head="UTC,a,a"), GRAMS, "2 for 'a' .*3 for 'a'"),
    (lines(iso, head="UTC,Load (MW)"), GRAMS, "column=NAME"),
    (lines(lambda t, v: f"{t};1,234", head="t;g/kWh"), {}, "decimal comma"),
    (lines(iso).replace("10-24 05", "10-44 05"), {}, "line 7"),
    (lines(iso).replace("2020-10-24 05:00:00", "soon"), {}, "line 7 has 'soon'"),
    (lines(iso).replace(f",{VALUES[5]}", ",12x"), {}, "line 7"),
    (lines(iso).replace(f",{VALUES[5]}", ",n/a"), {}, "no values from 2020-10-24 05:00.*60min"),
    (
        lines(lambda t, v: f"{t},{v if t.hour % 2 == 0 else ''}"),
        {},
        "no values from 2020-10-24 01:00",
    ),
    (
        lines(lambda t, v: f"{t},{t - HOUR},{v}", head="start,end,g/kWh"),
        {},
        "line 2 .*does not end",
    ),
    (lines(lambda t, v: f"{t},{t + 2 * HOUR},{v}", head="start,end,g/kWh"), {}, "several values"),
    (ONE_DAY, {}, "dates=day-first"),
    (f"{STATED}\n01/02/2020 00:00,1\n", {}, "dates=day-first"),
    (f"{STATED}\n2020-06-01 00:00,1\n", {}, "two or more times"),
    ("t,v\n43983.0,1\n43983.5,2\n", {}, "no rows with both a time"),
    ("", {}, "no rows with both a time"),
]


@pytest.mark.parametrize(("text", "options", "shown"), REFUSED, ids=[case[2] for case in REFUSED])
def test_what_is_in_doubt_is_named(text, options, shown, site):
    with pytest.raises(ValueError, match=f"oslo's forecast, .*{shown}"):
        hsgd.plan_hours({"oslo": site(text, **options)}, 1, 10 * HOUR)


@pytest.mark.parametrize(
    ("text", "options", "start"),
    [
        (ONE_DAY, {"dates": "day-first"}, "2020-02-01 00:00Z"),
        (ONE_DAY, {"dates": "month-first"}, "2020-01-02 00:00Z"),
        (SUMMER, {"zone": "UTC-5"}, "2020-07-01 05:00Z"),
        (
            '"Time Stamp","Name","LBMP ($/MWHr)"\n"01/15/2025 10:00",N.Y.C.,1\n'
            '"01/15/2025 11:00",N.Y.C.,2',
            {"zone": "America/New_York"},
            "2025-01-15 15:00Z",
        ),
        (
            "REGION,SETTLEMENTDATE,TOTALDEMAND,RRP\nNSW1,2025/01/01 00:05:00,7000,1\n"
            "NSW1,2025/01/01 00:10:00,7100,2",
            {"zone": "UTC+10", "column": "RRP", "unit": "AUD/MWh", "stamps": "end"},
            "2024-12-31 14:00Z",
        ),
    ],
)
def test_an_answer_settles_the_times(text, options, start, site):
    assert reading.forecast_of(site(text, **options)).start == pd.Timestamp(start).timestamp()


@pytest.mark.parametrize("day", ["2025-03-08", "2025-11-01"])
@pytest.mark.parametrize("shape", ["ERCOT", "SPP", "SPP with a zone", "SPP's local column"])
def test_american_hours_that_end_across_a_change_of_clock(day, shape, site):
    times = pd.date_range(day, periods=60, freq="h", tz="America/Chicago")
    options = {"unit": "USD/MWh", "zone": None if shape == "SPP" else "America/Chicago"}
    if shape == "ERCOT":
        head = "DeliveryDate,HourEnding,SettlementPointPrice,DSTFlag"
        text = lines(lambda t, v: f"{t:%m/%d/%Y},{t.hour + 1:02}:00,{v},N", times, head)
    else:
        options |= {"column": "LMP", "time": "Interval" if "local" in shape else None}
        head, form = "Interval,GMTIntervalEnd,LMP,MLC", "%m/%d/%Y %H:%M:%S"
        text = lines(
            lambda t, v: f"{t:{form}},{t.tz_convert('UTC'):{form}},{v},1", times + HOUR, head
        )
    found = reading.forecast_of(site(text, **options))
    assert found.starts.tolist() == seconds(times) and found.end == (times[-1] + HOUR).timestamp()
    np.testing.assert_allclose(found.values, VALUES / 1e3)


@pytest.mark.parametrize("change", ["2025-03-30 01:00Z", "2025-10-26 01:00Z"])
@pytest.mark.parametrize("hours_before", [2, -2])
@pytest.mark.parametrize("shape", ["marked", "unmarked", "old clock", "two columns"])
def test_spans_go_from_hours_to_quarters_and_cross_a_change_of_clock(
    change, hours_before, shape, site
):
    change = pd.Timestamp(change).tz_convert("Europe/Berlin")
    hours = pd.date_range(end=change - hours_before * HOUR, periods=31, freq="h")
    edges = hours.append(pd.date_range(hours[-1], periods=31, freq="15min")[1:])

    def written(time):
        is_marked = shape == "marked" and abs(time - change) <= HOUR
        return f"{time:%d/%m/%Y %H:%M:%S}" + f" ({time:%Z})" * is_marked

    def row(start, value):
        end = edges[edges.get_loc(start) + 1]
        end = start.tz_localize(None) + (end - start) if shape == "old clock" else end
        return f"{written(start)}{',' if shape == 'two columns' else ' - '}{written(end)},{value}"

    head = "Start (CET),End (CET)" if shape == "two columns" else "MTU (CET/CEST)"
    found = reading.forecast_of(site(lines(row, edges[:-1], f"{head},Price (EUR/MWh)")))
    assert found.starts.tolist() == seconds(edges[:-1]) and found.ends.tolist() == seconds(
        edges[1:]
    )
    means = found.means(np.arange(found.start, found.end + 1, 900), longest_gap=0)
    np.testing.assert_allclose(means, np.repeat(VALUES / 1e3, [4] * 30 + [1] * 30))


def test_an_empty_row_may_stand_for_the_skipped_hour(site):
    rows = [f"29.03.2020 0{h}:00 - 29.03.2020 0{h + 1}:00,{'' if h == 2 else h}" for h in (1, 2, 3)]
    found = reading.forecast_of(site("\n".join(["MTU (CET),EUR/kWh", *rows])))
    assert found.values.tolist() == [1, 3] and found.end - found.start == 7200


@pytest.mark.parametrize(
    ("title", "given", "name", "factor"),
    [
        ("co2_lbs_mwh", None, "g CO2", 0.45359237),
        ("co2_kg_kwh", None, "g CO2", 1e3),
        ("kg CO2 eq/kWh", None, "g CO2", 1e3),
        ("t CO2-e/MWh", None, "g CO2", 1e3),
        ("EUR per MWh", None, "EUR", 1e-3),
        ("price_eur_per_mwh", None, "EUR", 1e-3),
        ("Preis [€/MWh]", None, "EUR", 1e-3),
        ("NOK/kWh", None, "NOK", 1),
        ("Price (ct/kWh)", None, "cents", 1),
        ("Price (ct/kWh)", "EUR cents/kWh", "EUR", 0.01),
        ("LBMP ($/MWHr)", "USD/MWh", "USD", 1e-3),
        ("SpotPriceDKK", "DKK/MWh", "DKK", 1e-3),
        ("SE3 Price (EUR)", "eur/mwh", "EUR", 1e-3),
        ("RRP", "KES/kWh", "KES", 1),
    ],
)
def test_units(title, given, name, factor):
    assert units.unit_of(title, given) == units.Unit(name, pytest.approx(factor))


@pytest.mark.parametrize(
    ("title", "given"),
    [
        *((title, None) for title in ["value", "Carbon Intensity", "RRP", "RRP/MWh", "CO2/kWh"]),
        *((title, None) for title in ["SpotPriceDKK", "c€/kWh", "mg/kWh", "1000 lbs/MWh"]),
        ("SpotPriceDKK", "EUR/MWh"),
        ("Price", "g/kWh"),
        ("lbs/MWh", "g/kWh"),
        ("$/MWh", "USD/kWh"),
        ("ct/kWh", "EUR/kWh"),
        ("value", "EUR"),
        ("value", "ton/MWh"),
    ],
)
def test_a_unit_that_is_open_or_contradicted_is_refused(title, given):
    with pytest.raises(ValueError, match="unit="):
        units.unit_of(title, given)


@pytest.mark.parametrize(
    "title", ["Time", "Time (PT)", "HourDK", "GMT/BST", "UTC+1", "utc_plus_1", "Local (not UTC)"]
)
def test_a_title_that_leaves_the_zone_open(title):
    assert zones.stated_in(title) is None


@pytest.mark.parametrize(
    ("titles", "shown"),
    [
        (("DKK/MWh", "EUR/MWh"), "cannot be compared .*in DKK.*in EUR"),
        (("g/kWh", "EUR/MWh"), "cannot be compared"),
        (("$/MWh", "$/MWh"), "different currencies.*unit=USD/MWh"),
        (("ct/kWh", "ct/kWh"), "different currencies"),
        (("SpotPriceDKK", "SpotPriceEUR"), "unit="),
    ],
)
def test_forecasts_of_other_kinds_are_not_compared(titles, shown, site):
    sites = {
        name: site(lines(iso, head=f"UTC,{title}"))
        for name, title in zip("ab", titles, strict=True)
    }
    with pytest.raises(ValueError, match=shown):
        hsgd.plan_hours(sites, 1, 10 * HOUR)


def test_a_series_is_asked_for_its_zone_and_unit_too():
    def read(**options):
        series = pd.Series(VALUES, BERLIN.tz_localize(None))
        return reading.forecast_of(hsgd.SiteForecast(series, speed=1, kilowatts=1, **options))

    assert read(**IN_BERLIN, **GRAMS).starts.tolist() == seconds(TIMES)
    for given, wanted in (IN_BERLIN, "unit="), (GRAMS, "zone="):
        with pytest.raises(ValueError, match=wanted):
            read(**given)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("filler", ["\n", "x\n"])
def test_lines_outside_the_table_take_no_memory(filler, site):
    text = "Title" + "," * 190 + "\n" + lines(iso) + filler * 100_000
    padded = site(text)
    tracemalloc.start()
    try:
        found, peak = reading.forecast_of(padded), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(found.values) == len(VALUES) and peak < 20 * len(text)
