"""The unit of a forecast's values, from their title or from the user."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from hsgd.power.spelling import words

CARBON = "g CO2"
#: Many currencies go by these names. Each is this much of its currency.
VAGUE = {"$": 1.0, "cents": 0.01}
_GRAMS = {"g": 1.0, "gram": 1.0, "kg": 1e3, "t": 1e6, "tonne": 1e6, "lb": 453.59237}
_KILOWATT_HOURS = {"k": 1.0, "m": 1e3, "g": 1e6}
_SIGNS = {"€": "EUR", "euro": "EUR", "£": "GBP", "$": "$", "p": "pence", "pence": "pence"}
_CENTS = "cents?|cts?|c|¢"
#: Other sets of three letters in a title, such as RRP, need not be currencies.
_CODES = (
    "aud|bgn|brl|cad|chf|clp|cny|czk|dkk|eur|gbp|huf|inr|isk|jpy|krw|mxn|nok|nzd|pln|ron|rsd|sek|"
    "sgd|uah|usd|zar"
)
_PER_ENERGY = r"(?: ?/ ?| per ?| )(?P<energy>[kmg]) ?w ?hr?\b"
_MASS = rf"(?P<mass>{'|'.join(_GRAMS)})s?(?: ?(?:of )?co ?2[- ]?(?:eq?)?\.?)?"
_EXAMPLES = "unit=g/kWh, unit=lbs/MWh or unit=EUR/MWh"


@dataclass(frozen=True)
class Unit:
    """A value times ``factor`` is so many of ``name`` for a kilowatt-hour."""

    name: str
    factor: float


def unit_of(title: str, given: str | None) -> Unit:
    plain = words(title)
    found = {_unit(match) for match in re.finditer(_pattern(_CODES), plain)}
    stated = found.pop() if len(found) == 1 else None
    if given is None:
        if stated is None:
            raise ValueError(f"{title!r} does not state its whole unit: give it, as in {_EXAMPLES}")
        return stated
    # The user may name any currency, by its code in capitals.
    codes = "|".join([_CODES, *map(str.lower, re.findall(r"^(?!CO|TON)[A-Z]{3}\b", given))])
    if not (match := re.fullmatch(_pattern(codes), words(given.strip()))):
        raise ValueError(f"{given!r} is no mass or currency for an energy, as in {_EXAMPLES}")
    unit = _unit(match)
    if not (_fits_part(unit, plain) if stated is None else _fits(unit, stated)):
        raise ValueError(f"{title!r} is not in unit={given}")
    return unit


def is_no_rate(title: str) -> bool:
    """Whether it states a share or a power, which a forecast's values cannot be."""
    return bool(re.search(r"%|\bpercent|[(\[][kmg] ?w[)\]]", words(title)))


def _pattern(codes: str) -> str:
    currency = rf"(?P<currency>{codes}|{'|'.join(map(re.escape, _SIGNS))})"
    money = rf"{currency}(?:[- ]?(?P<hundredth>{_CENTS}))?|{_CENTS}"
    # What comes just before may change the amount, as in c€, A$ and 1000 lbs.
    return rf"(?<![\w$€£])(?<!00 )(?:{_MASS}|{money}){_PER_ENERGY}"


def _unit(match: re.Match[str]) -> Unit:
    per = 1 / _KILOWATT_HOURS[match["energy"]]
    if match["mass"]:
        return Unit(CARBON, _GRAMS[match["mass"]] * per)
    if (currency := match["currency"]) is None:
        return Unit("cents", per)
    return Unit(_SIGNS.get(currency, currency.upper()), per / 100 if match["hundredth"] else per)


def _fits(given: Unit, stated: Unit) -> bool:
    if stated.name in VAGUE and given.name not in (CARBON, stated.name):
        stated = Unit(given.name, stated.factor * VAGUE[stated.name])
    return given.name == stated.name and math.isclose(given.factor, stated.factor)


def _fits_part(given: Unit, title: str) -> bool:
    """A title such as SpotPriceDKK states a part of its unit."""
    if currencies := re.findall(rf"\b(?:{_CODES})\b|[€£]", title):
        return given.name in {_SIGNS.get(name, name.upper()) for name in currencies}
    return given.name != CARBON or not re.search(r"price|\$", title)
