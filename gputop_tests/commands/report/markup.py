"""Builds and saves HTML in which every string is text unless it was itself built here."""

from __future__ import annotations

import html
import os
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import TypeAlias

from gputop_tests.model.errors import UserError
from gputop_tests.model.files import replacing
from gputop_tests.model.text import plain
from gputop_tests.recording import home, layout
from gputop_tests.recording.reader import ALL_FILES

_HEAD = """\
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
"""


class Html(str):
    """Markup, as opposed to text."""


Content: TypeAlias = "str | Iterable[Content] | None"


def join(content: Content) -> Html:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return Html(html.escape(plain(content), quote=False))
    return Html("".join(map(join, content or ())))


def tag(selector: str, *content: Content, **attributes: str | None) -> Html:
    """Build an element. ``selector`` is a name and classes, like "div.card.bad". It is not escaped, so must be ours."""
    name, *classes = selector.split(".")
    named = {"class": " ".join(classes) or None} | {key.replace("_", "-"): each for key, each in attributes.items()}
    written = "".join(f' {key}="{html.escape(plain(value))}"' for key, value in named.items() if value is not None)
    return Html(f"<{name}{written}>{join(content)}</{name}>")


def section(title: str, *content: Content, note: Content = None) -> Html:
    """A titled section, or nothing if it has no content."""
    body = join(content)
    heading = tag("div.section-head", tag("h2", title), note and tag("p.note", note))
    return tag("section", heading, body, id=title.lower().replace(" ", "-")) if body else Html("")


def table(columns: Sequence[str], rows: Iterable[Sequence[Content]]) -> Html:
    """A table, or nothing if it has no rows. A column's name may end in a class for its cells, like "Time.number"."""
    names = [column.partition(".")[0] for column in columns]
    classes = [column.removeprefix(name) for column, name in zip(columns, names, strict=True)]
    body = [tag("tr", (tag(f"td{style}", cell) for style, cell in zip(classes, row, strict=True))) for row in rows]
    head = tag("tr", (tag(f"th{style}", name) for name, style in zip(names, classes, strict=True)))
    return tag("div.panel.scroll", tag("table", tag("thead", head), tag("tbody", body))) if body else Html("")


def folded(title: Content, *content: Content, unfolded: bool = False) -> Html:
    return tag("details", tag("summary", title), content, open="" if unfolded else None)


def listed(selector: str, items: Iterable[Content]) -> Html:
    return tag(selector, (tag("li", item) for item in items))


def terms(selector: str, pairs: Iterable[tuple[str, Content]]) -> Html:
    return tag(selector, ((tag("dt", name), tag("dd", content)) for name, content in pairs))


def card_head(badge: str, title: str, note: str) -> Content:
    return tag("span.badge", badge), tag("h3", title), tag("span.meta", note)


def tile(name: str, value: Content, note: str, bar: Content = None) -> Html:
    return tag("div.panel.tile", tag("span.label", name), tag("strong", value), tag("span.meta", note), bar)


def meter(share: float, style: str) -> Html:
    return tag("div.meter", tag(f"i.{style}", style=f"width:{share:.1%}"))


def document(title: str, body: Html, more_style: str = "") -> str:
    """A whole page, which needs no other file, no network and no script."""
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8") + more_style
    head = tag("head", Html(_HEAD), tag("title", f"{title} - gputop-tests"), tag("style", Html(style)))
    return f"<!doctype html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def spare_recordings(option: str, path: Path) -> None:
    real = Path(os.path.realpath(path))
    in_recording = real.name in (*ALL_FILES, layout.TERMINAL_LOG, layout.JUNIT)
    if real.name == home.HISTORY or (in_recording and os.path.exists(real.with_name(layout.EVENTS))):
        whole = "the recording" if in_recording else "the history"
        raise UserError(f"{option} would overwrite {path}, which is part of {whole}. Name another file.")


def write_page(markup: str, path: Path) -> None:
    spare_recordings("--html", path)
    try:
        with replacing(path) as file:
            file.write(markup)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
