"""What each CI service can do: fold lines, mark a line of source, keep a summary, and link to the job."""

from __future__ import annotations

import html
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from gputop_tests.model.stacks import Frame
from gputop_tests.model.text import one_line, plain, shorten

MAX_ANNOTATIONS_PER_LEVEL = 10
MAX_STEP_SUMMARY_BYTES = 1024 * 1024

# GitHub obeys "::" after any indent. It, Azure and TeamCity obey "##name[" anywhere in a line.
_COMMAND = re.compile(r"^([^\S\n]*:)(?=:)|(##)(?=\w{0,12}\[)", re.MULTILINE)


def harmless(text: str) -> str:
    """Text from the run, with a space put into anything that a CI service would take for a command."""
    return _COMMAND.sub(r"\1\2 ", plain(text))


def indented(text: str, indent: str = "    ") -> str:
    return "".join(f"{indent}{line}\n" if line else "\n" for line in text.rstrip("\n").split("\n"))


def on_github() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def folding() -> Callable[[str, str], str] | None:
    """How this job's log folds a text under a title. None where it cannot, as in a terminal, a file or Jenkins."""
    if on_github():
        return _github_group
    if os.environ.get("GITLAB_CI"):
        return _gitlab_section
    return _buildkite_group if os.environ.get("BUILDKITE") == "true" else None


def _github_group(title: str, text: str) -> str:
    token = os.urandom(16).hex()
    return (
        f"::group::{_data(harmless(one_line(title)))}\n::stop-commands::{token}\n"
        f"{indented(plain(text), '')}::{token}::\n::endgroup::\n"
    )


def _gitlab_section(title: str, text: str) -> str:
    section = f"{int(time.time())}:gputop_{os.urandom(4).hex()}"
    return (
        f"\x1b[0Ksection_start:{section}[collapsed=true]\r\x1b[0K{one_line(title)}\n"
        f"{indented(plain(text))}"
        f"\x1b[0Ksection_end:{section}\r\x1b[0K\n"
    )


def _buildkite_group(title: str, text: str) -> str:
    # A group lasts until the next one, so an open one must follow, or the rest of the run would be hidden.
    # "^^^ +++" first opens the group that holds the verdict.
    return f"^^^ +++\n--- {one_line(title)}\n{indented(plain(text))}+++ The run's output continues\n"


def annotation(level: str, title: str, message: str, places: Sequence[Frame], cwd: str) -> str:
    """GitHub's log command that marks the first of ``places`` that lies in the repository."""
    properties = {**_position(places, cwd), "title": one_line(title, 250)}
    listed = ",".join(f"{name}={_property(value)}" for name, value in properties.items())
    return f"::{level} {listed}::{_data(shorten(harmless(message), 4000))}\n"


def summarise(heading: str, overview: str, rows: Sequence[Sequence[str]], details: Mapping[str, str]) -> None:
    """Add a table of incidents to GitHub's summary of the step. Raises OSError."""
    if not on_github() or not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    # The summary is HTML. Markdown is not parsed inside HTML, so only one kind of escaping is needed.
    head = "<tr><th>Incident</th><th>Test</th><th>Worker</th><th>Outcome</th><th>Why</th></tr>"
    body = "\n".join(f"<tr>{''.join(f'<td>{_inline(cell)}</td>' for cell in row)}</tr>" for row in rows)
    blocks = [f"\n<h3>{_inline(heading)}</h3>\n<p>{_inline(overview)}</p>\n\n"]
    if rows:
        blocks.append(f"<table>\n{head}\n{body}\n</table>\n\n")
    blocks += (
        f"<details><summary>{_inline(title)}</summary>\n\n<pre>{html.escape(plain(text))}</pre>\n\n</details>\n\n"
        for title, text in details.items()
    )
    with open(path, "ab") as file:
        # If the file exceeds the limit, GitHub drops all of it, including what the step's other tools wrote.
        for block in map(str.encode, blocks):
            if file.tell() + len(block) <= MAX_STEP_SUMMARY_BYTES:
                file.write(block)


def _position(places: Sequence[Frame], cwd: str) -> dict[str, str]:
    root = os.path.realpath(os.environ.get("GITHUB_WORKSPACE") or cwd)
    for place in places:
        path = Path(os.path.realpath(os.path.join(cwd, one_line(place.file))))
        if place.file and path.is_relative_to(root):
            return {"file": str(path.relative_to(root))} | ({"line": str(place.line)} if place.line else {})
    return {}


def _data(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _property(text: str) -> str:
    return _data(harmless(text)).replace(":", "%3A").replace(",", "%2C")


def _inline(text: str) -> str:
    return html.escape(one_line(text, 2000))


def job_url() -> str:
    """The job's page on GitHub Actions, GitLab, Buildkite or Jenkins. It is empty elsewhere."""
    github = [os.environ.get(f"GITHUB_{name}") for name in ("SERVER_URL", "REPOSITORY", "RUN_ID")]
    others = (os.environ.get(name) for name in ("CI_JOB_URL", "BUILDKITE_BUILD_URL", "BUILD_URL"))
    url = "{}/{}/actions/runs/{}".format(*github) if all(github) else next(filter(None, others), "")
    return url if re.fullmatch(r"https?://[\w.:/%#?=&~+-]{1,400}", url, re.ASCII) else ""
