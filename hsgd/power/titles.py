"""What a forecast's header says: which column holds the values, their unit, and the time zone."""

from __future__ import annotations

import re
import unicodedata
import zoneinfo

CARBON = "g CO2"
_GRAMS = {"g": 1.0, "kg": 1e3, "t": 1e6, "tonne": 1e6, "lb": 453.59237}
_KILOWATT_HOURS = {"k": 1.0, "m": 1e3, "g": 1e6}
_CURRENCIES = {"€": "EUR", "£": "GBP", "$": "USD", "ct": "cents", "cent": "cents", "p": "pence"}
_PRICE = r"price|preis|tariff|\blmp\b"
#: Abbreviations that do not say which clock changes apply, or stand for several zones.
_VAGUE_ZONE = r"\b([ecmp][sdp]?t|[bijkh]st|[we]es?t|(a[ecw]|nz)[sd]t)\b|(utc|gmt) ?[+-]"
_ZONE_WORDS = r"\b(lo[ck]al|ortszeit|(east|west)ern|central|mountain|pacific|atlantic|"
_ZONE_WORDS += r"standard|daylight|summer|prevailing)"
#: Such as PDT, or a country's letters.
_ZONE_LETTERS = r"\b(?!GMT)[A-Z]{2,3}T\b|(?<=[a-z][ (])\(?(?!AM|PM|HH|MM|DD|YY|ID|TO)[A-Z]{2}\b"


def _plain(title: str) -> str:
    return unicodedata.normalize("NFKC", title).lower().replace("_", " ")


def _spaced(title: str) -> str:
    """HourUTC and hour_UTC have two words each."""
    return re.sub("(?<=[a-z])(?=[A-Z])|_", " ", title)


def _words(title: str) -> str:
    return _plain(_spaced(title))


def names_values(title: str) -> bool:
    title = _plain(title)
    is_share = re.search("percent|%|share|(low|zero).?carbon|carbon.?free", title)
    return bool(re.search(f"intens|carbon|co2|{_PRICE}", title) and not is_share)


def names_ends(title: str) -> bool:
    """Whether a value's time is the end of its period."""
    title = _words(title)
    names_start = re.search(r"\b(start|begin|von|from)", title)
    return bool(re.search(r"\b(end(e|ing)?|bis|to)\b", title)) and not names_start


def names_issue(title: str) -> bool:
    """Whether these are the times at which the values were made, and not those that they hold."""
    made = r"\b(issue|creat|publi|updat|modifi|generated|retriev|fetch|run\b|as of)"
    return bool(re.search(made, _words(title)))


def names_utc(title: str) -> bool:
    return bool(re.search(r"\b(utc|gmt)\b(?! ?[+-])", _words(title)))


def zone_in(title: str) -> str:
    continents = "Africa|America|Asia|Atlantic|Australia|Europe|Pacific|US"
    if named := re.search(rf"\b({continents})(/[\w-]+)+", title):
        return named[0]
    words = _words(title)
    if re.search(r"\b(ces?t|mes?z)\b", words):
        return "Europe/Brussels"
    cities = (_plain(each.split("/")[-1]) for each in zoneinfo.available_timezones() if "/" in each)
    spaced = " ".join(["", *re.findall("[a-z]+", words), ""])
    names_a_place = re.search(_ZONE_WORDS, words) or any(f" {each} " in spaced for each in cities)
    abbreviated = re.search(_VAGUE_ZONE, words) or re.search(_ZONE_LETTERS, _spaced(title))
    if abbreviated or (names_a_place and not names_utc(title)):
        raise ValueError(
            f"its times are in {title[:40]!r}: give their zone, as in zone=Europe/Oslo"
        )
    return "UTC"


def unit_in(title: str) -> tuple[str, float]:
    """And the factor to that unit for a kilowatt-hour."""
    plain = _plain(title)
    energy = re.search(r"([kmg])wh", plain)
    per = 1 / _KILOWATT_HOURS[energy[1]] if energy else 1.0
    if energy and (mass := re.search(r"\b(kg|g|t|tonne|lb)s?(?=co2|\b)", plain)):
        return CARBON, _GRAMS[mass[1]] * per
    money = re.search(r"\b(ct|cent|p)s?(?= ?/| per| kwh)", plain) or re.search(
        r"([€£$]|\b[a-z]{3}(?= ?/| per ?[kmg]wh)(?<!lmp)|\b(eur|usd|gbp)\b)", plain
    )
    if money and energy:
        return _CURRENCIES.get(money[1], money[1].upper()), per
    if money or re.search(_PRICE, plain):
        return "in currency" if energy else "in price", per
    if per != 1:
        raise ValueError(f"{title[:40]!r} names no mass or currency, as kg/MWh or EUR/MWh do")
    return CARBON, per
