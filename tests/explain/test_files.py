import gzip
import json
import lzma
import random
import sys
import tracemalloc
from pathlib import Path

import pytest
from harness import MONITOR
from hypothesis import given, settings
from hypothesis import strategies as st
from saved_logs import NAMES, STUCK, explain, findings, saved, under

from gputop_tests.commands.explain import reading
from gputop_tests.commands.explain.answer import as_text
from gputop_tests.commands.explain.logbook import MAX_TESTS
from gputop_tests.model.errors import UserError


def coloured(text, escape="\x1b"):
    return "\n".join(f"{escape}[1;32m{line}{escape}[0m" for line in text.split("\n"))


FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "crlf-twice": lambda text: text.replace("\n", "\r\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be-bare": lambda text: text.encode("utf-16-be"),
    "utf-16-le-bare": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "gzip-in-parts": lambda text: gzip.compress(text[:50].encode()) + gzip.compress(text[50:].encode()),
    "colours": coloured,
    "pasted-colours": lambda text: coloured(text, "^["),
    "web-page": lambda text: text.replace(" ", "\xa0"),
    "hole": lambda text: "\0" * 5000 + text,
}


@pytest.mark.parametrize("form", FORMS)
def test_however_it_was_saved_the_answer_is_the_same(form):
    for name in ("pytest-faulthandler", "ctest-verbose", "julia", "lit-timeout", "sugar", "monitor-cancel"):
        for log in (saved(name), under("github", saved(name))):
            assert explain(FORMS[form](log)) == explain(log), name


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("pytest-quiet", "unittest")])
def test_a_cut_first_line_changes_nothing(name):
    for log in (saved(name), under("jenkins", saved(name))):
        for cut in range(1, log.index("\n"), 23):
            assert explain(log[cut:]) == explain(log)


def test_the_answer_does_not_depend_on_where_blocks_end(monkeypatch):
    log = under("gitlab", "\n".join(map(saved, NAMES))).replace("\r", "").encode("utf-16")
    whole = explain(log)
    monkeypatch.setattr(reading, "BLOCK_BYTES", 101)
    assert explain(log) == whole


def test_a_gzip_file_that_ends_early_is_read_as_far_as_it_goes():
    answer = explain(gzip.compress(saved("pytest-verbose").encode())[:-8])
    assert answer["tests"] == [STUCK]
    assert "cut short" in answer["summary"]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (random.Random(1).randbytes(5000), "is a binary file, not a log"),
        (bytes(5000), "is a binary file, not a log"),
        (Path(sys.executable).read_bytes()[:300_000], "is a binary file, not a log"),
        (lzma.compress(b"log"), "xz -dc"),
        (b"\x1f\x8b" + b"x" * 50, "damaged gzip"),
    ],
    ids=["random", "zeros", "program", "xz", "gzip"],
)
def test_what_is_not_text_is_refused_by_name(data, words):
    with pytest.raises(UserError, match=words):
        explain(data)


def test_a_log_without_tests_says_so_and_how_it_ends():
    assert explain("")["summary"] == "The log is empty, so it has no tests."
    assert explain("+ make\ncaf\xe9 built\n".encode("latin-1"))["summary"] == (
        "The log shows no tests from pytest, unittest, ctest, gtest, lit, Bazel or Julia. "
        "If tests ran, explain does not know their format, and cannot tell whether they finished. "
        'The last step was "make". The last output is on line 2: "caf\ufffd built".'
    )


def test_memory_is_bounded_for_an_endless_line_and_endless_tests():
    starts = "".join(f"[ RUN      ] Suite.Case{n}\n" for n in range(3 * MAX_TESTS))
    packed = gzip.compress(starts.encode() + b"x" * 20_000_000 + b" Too many open files\n", 1)
    tracemalloc.start()
    answer = explain(packed)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000
    assert len(answer["tests"]) == MAX_TESTS
    assert f"Only the last {MAX_TESTS}" in answer["summary"]
    assert answer["causes"][0]["kind"] == "descriptors"


LINES = [line for name in NAMES for line in under("buildkite", saved(name)).split("\n") + saved(name).split("\n")]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(LINES), st.integers(0, 90), st.text(max_size=8), st.booleans())))
def test_any_mixture_of_lines_gives_plain_text(pieces):
    log = "starting the job\n" * 200 + "".join(
        line[:at] + noise + line[at:] + "\n" * ends for line, at, noise, ends in pieces
    )
    text = as_text([findings(log)])
    assert text
    assert "\x1b" not in text


def test_the_command_reads_files_and_pipes(project):
    path = project.folder / "job.log.gz"
    path.write_bytes(gzip.compress(under("jenkins", saved("pytest-verbose") + "\u00e9").encode()))
    text = project.call([*MONITOR, "explain", path], env={"PYTHONIOENCODING": "ascii"})
    assert (text.returncode, text.stderr) == (0, "")
    assert text.stdout.startswith(f"{STUCK} never finished.\n")
    with open(path, "rb") as stream:
        assert json.loads(project.call([*MONITOR, "explain", "--json", "-"], stdin=stream).stdout)["tests"] == [STUCK]


@pytest.mark.parametrize(("path", "words"), [("absent.log", "No such file"), ("sysfs", "holds no log")])
def test_the_command_names_what_it_cannot_read(project, path, words):
    done = project.call([*MONITOR, "explain", path])
    assert done.returncode == 2
    assert words in done.stderr
