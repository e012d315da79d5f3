"""Which variables the loops around a line name, and how much source is parsed to tell."""

import ast
import os

import pytest

from gputop_tests.sources.stacks import source_code

HELPERS = "def helper(rows):\n    for row in rows:\n        print(row)\n" * 100
SOURCES = {
    "a_function": "def test_it():\n    for step in steps:\n        HERE\n",
    "a_method": "class TestIt:\n    @mark\n    async def test_it(\n        self,\n    ):\n"
    "        for step in steps:\n            HERE\n",
    "after_a_text": 'def test_it():\n    text = """\nno indent\n"""\n    for step in steps:\n        HERE\n',
    "after_an_inner_function": "def test_it():\n    def inner():\n        pass\n    for step in steps:\n        HERE\n",
}


def items(tmp_path, source, function, newline="\n"):
    text = HELPERS + source + HELPERS
    (tmp_path / "test_it.py").write_text(text, newline=newline)
    line = text[: text.index("HERE")].count("\n") + 1
    return source_code.loop_names(os.getpid(), str(tmp_path / "test_it.py"), function, line).items


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", SOURCES)
def test_only_the_frames_function_is_parsed(tmp_path, monkeypatch, name, newline):
    parsed, parse = [], ast.parse
    source_code._loops.cache_clear()
    monkeypatch.setattr(ast, "parse", lambda source: parsed.append(source) or parse(source))
    found = items(tmp_path, SOURCES[name], "TestIt.test_it", newline)
    monkeypatch.undo()
    assert found == {"step"} and parsed and not any("helper" in each for each in parsed)


@pytest.mark.parametrize(
    ("function", "source"),
    [
        ("<module>", "for step in steps:\n    HERE\n"),
        ("test_it.<locals>.<listcomp>", "def test_it():\n    return [HERE for step in steps]\n"),
        ("helper", "def renamed():\n    for step in steps:\n        HERE\n"),
    ],
)
def test_a_frame_with_no_definition_of_its_name_has_its_loops_too(tmp_path, function, source):
    assert items(tmp_path, source, function) == {"step"}
