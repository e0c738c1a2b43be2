"""The report's HTML. It has no scripts and loads nothing."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Sequence
from html import escape

NONE = "\N{EN DASH}"
HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 68rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #ddd }
h3 { margin: 1rem 0 .3rem; font-size: 1rem }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem 1.4rem .25rem 0; text-align: left; vertical-align: top; min-width: 4rem;
  border-bottom: 1px solid #eee }
summary { cursor: pointer; margin: .4rem 0 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr));
  gap: 0 1.5rem }
img { width: 100% } .note { color: #555; font-size: .9rem } .legend > span { margin-right: 1rem }
i { display: inline-block; width: .8em; height: .8em; margin-right: .35em; border-radius: 2px }
.verdict { background: #f3f7fa; border-left: 4px solid #0072B2; padding: .1rem 1.1rem;
  margin: 1rem 0 }
pre { background: #fff; border: 1px solid #ddd; padding: .6rem .8rem; white-space: pre-wrap }
</style>
"""


class Html(str):
    """Markup of our own. All other text is escaped."""


def escaped(content: object) -> str:
    return content if isinstance(content, Html) else escape(str(content))


def tag(name: str, content: object) -> Html:
    return Html(f"<{name}>{escaped(content)}</{name}>")


def note(text: str) -> str:
    return f'<p class="note">{escaped(text)}</p>'


def swatch(colour: str, text: str) -> Html:
    return Html(f'<i style="background:{colour}"></i>{escaped(text)}')


def legend(entries: Iterable[Html]) -> str:
    return f'<p class="legend">{" ".join(tag("span", each) for each in entries)}</p>'


def image(description: str, svg: bytes) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return f'<img alt="{escaped(description)}" src="{source}">'


def panel(title: str, svg: bytes, key: Sequence[Html] = ()) -> str:
    return f"<div>{tag('h3', title)}{image(title, svg)}{legend(key) if key else ''}</div>"


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(tag("th", each) for each in header)
    body = "".join(f"<tr>{''.join(tag('td', each) for each in row)}</tr>\n" for row in rows)
    return f'<div class="table"><table><tr>{head}</tr>\n{body}</table></div>'
