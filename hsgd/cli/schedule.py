"""`hsgd schedule`."""

from __future__ import annotations

import time
from argparse import Namespace

from hsgd.cli import quantities
from hsgd.cli.flags import UsageError
from hsgd.power.scheduling import PlannedHours, SiteForecast, plan_hours

_MOST_SHOWN = 20
_FILE_OPTIONS = "zone", "unit", "time", "column", "stamps", "dates"


def print_schedule(flags: Namespace) -> None:
    if (out := flags.out).suffix != ".json":
        raise UsageError(f"--out must name a .json file, got {out}")
    try:
        for_all = {name: getattr(flags, name) for name in _FILE_OPTIONS}
        sites = dict(_site(words, for_all) for words in flags.site)
        if len(sites) < len(flags.site):
            raise UsageError("each --site needs a name of its own")
        names = "quorum", "shortest", "start", "slot", "fill_gaps"
        options = {name: getattr(flags, name) for name in names}
        planned = plan_hours(sites, flags.work, flags.deadline, **options)
        out.parent.mkdir(parents=True, exist_ok=True)
        planned.save(out)
        planned.plot(out.with_suffix(".png"))
    except (ValueError, ImportError, OSError, OverflowError) as error:
        raise UsageError(str(error)) from None
    print(*_lines(planned), f"Wrote {out} and {out.with_suffix('.png')}", sep="\n")
    if planned.end <= time.time():
        print("These hours are past, so a job that follows them would never pause.")
    else:
        print(f"To follow it: hsgd.Pauses(optimizer, {str(out)!r}), or hsgd train --hours {out}")


def _site(words: list[str], for_all: dict[str, str | None]) -> tuple[str, SiteForecast]:
    options = for_all | dict(word.partition("=")[::2] for word in words[4:])
    if len(words) < 4 or options.keys() != for_all.keys() or "" in options.values():
        keys = ", ".join(f"{name}=" for name in _FILE_OPTIONS)
        raise UsageError(f"--site takes NAME FILE SPEED KILOWATTS, and then any of {keys}")
    name, file, speed, power = words[:4]
    kilowatts = quantities.kilowatts(power)
    return name, SiteForecast(file, speed=quantities.count(speed), kilowatts=kilowatts, **options)


def _lines(planned: PlannedHours) -> list[str]:
    lines = [f"Took for {name}: {note}" for name, note in planned.notes.items()]
    for name, stretches in planned.hours.items():
        hours = sum((end - start).total_seconds() for start, end in stretches) / 3600
        lines.append(f"{name}: {hours:g} hours, in UTC")
        lines += [f"  {a:%Y-%m-%d %H:%M} to {b:%Y-%m-%d %H:%M}" for a, b in stretches[:_MOST_SHOWN]]
        lines += ["  and more"] * (len(stretches) > _MOST_SHOWN)
    scale, unit = (1e-3, "kg CO2") if planned.unit == "g CO2" else (1, planned.unit)
    lines.append(
        f"{scale * planned.cost:,.2f} {unit}, against {scale * planned.cost_at_once:,.2f} for "
        f"starting everywhere at once: {planned.saving:.1%} less"
    )
    if gap := planned.gap:
        lines.append(f"The solver ran out of time: the best may be up to {gap:.2%} cheaper.")
    return lines
