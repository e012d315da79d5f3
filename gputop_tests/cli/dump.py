"""``gputop-tests dump``"""

from __future__ import annotations

import json
import shlex
from typing import Any

from gputop_tests.cli.glance import Glance, Sight, take_glance
from gputop_tests.cli.options import Parser, process_id
from gputop_tests.model import codec
from gputop_tests.model.render import stack_text
from gputop_tests.model.text import duration, one_line
from gputop_tests.sources import discovery

_EXAMPLES = """\
gputop-tests dump 4121
gputop-tests dump --json 4121 | jq -r '.workers[].summary'"""


def main(arguments: list[str]) -> int:
    about = "Watch a process tree for about three seconds, print what each worker is doing or waits for, and exit."
    parser = Parser("dump", about, _EXAMPLES, ("sysfs", "readonly"))
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("pid", metavar="PID", help="any process; its descendants are included")
    flags = parser.parse_args(arguments)
    run = discovery.run_of(process_id(flags.pid), climb=False)
    glance = take_glance(run, parser.settings(flags))
    text = json.dumps(_as_json(run, glance), indent=2, default=codec.to_plain) if flags.json else _as_text(run, glance)
    print(text, flush=True)
    return 0


def _as_json(run: discovery.Found, glance: Glance) -> dict[str, Any]:
    return {
        "pid": run.pid,
        "command": run.command,
        "watched_s": round(glance.watched_s, 1),
        "summary": glance.sights[0].summary if glance.sights else "No worker was seen.",
        "workers": glance.sights,
        "gpus": glance.gpus,
        "warnings": glance.warnings,
    }


def _as_text(run: discovery.Found, glance: Glance) -> str:
    by = " by the run's own monitor" if glance.by_owner else ""
    lines = [
        f"pid {run.pid}: {one_line(shlex.join(run.command), 200)}",
        f"Watched for {duration(glance.watched_s)}{by}.",
    ]
    if not glance.by_owner and any(sight.status == "waiting" for sight in glance.sights):
        lines[-1] += f" That is too short to tell a hang from a long wait; for that: gputop-tests attach {run.pid}"
    for sight in glance.sights:
        lines += ["", *_paragraph(sight)]
    if glance.warnings:
        lines += ["", *(f"warning: {one_line(each, 2000)}" for each in glance.warnings)]
    return "\n".join(lines)


def _paragraph(sight: Sight) -> list[str]:
    status = f"{sight.confidence} {sight.status}" if sight.confidence else sight.status
    where = f" in {sight.test} ({sight.phase})" if sight.test else ""
    title = one_line(f"{sight.worker} (pid {sight.pid}): {status}{where}", 2000)
    if sight.status == "idle":
        return [title]
    body = [one_line(line, 2000) for line in (sight.summary, sight.remedy) if line]
    for heading, lines in (("Who waits for whom", sight.chain if len(sight.chain) > 1 else ()), ("Facts", sight.facts)):
        body += [f"{heading}:", *(f"  {one_line(line, 500)}" for line in lines)] if lines else []
    if sight.stacks:
        body += ["Stacks, innermost first:", *(f"  {line}" for line in stack_text(sight.stacks).splitlines())]
    return [title, *(f"  {line}".rstrip() for line in body)]
