import re

from made_nights import Night, write_all
from reporting import HOSTILE, in_browser

from gputop_tests import cli
from gputop_tests.model.stacks import Frame

QUESTIONS = """{
  rows: [...page.querySelectorAll(".grid tbody tr")].map((row) => ({
    test: row.querySelector(".test b").innerText,
    cells: [...row.querySelectorAll(".cell")].map((cell) => ({
      title: cell.title,
      colour: frame.contentWindow.getComputedStyle(cell).backgroundColor,
      left: cell.getBoundingClientRect().left,
    })),
  })),
}"""


def test_the_grid_in_a_real_browser_where_text_from_the_runs_stays_text(project, capsys):
    nasty = HOSTILE + "w" * 5000
    nights = [
        Night(0, nasty, x="1").ran("t::a").ran(nasty),
        Night(1, nasty, x=nasty).hung("t::a", 500).hung(nasty, place=Frame(nasty, nasty, 1)),
        Night(2).start("t::a").crash("t::a"),
        Night(3).ran("t::a", 1, "failed").ran(nasty, 0, "skipped"),
    ]
    write_all(project.folder / "nights", nights)
    assert cli.main(["trends", str(project.folder / "nights"), "--html", str(project.folder / "report.html")]) == 0
    assert not re.search(r"[\x1b\r\0]|^\s*::|##\[", capsys.readouterr().out, re.MULTILINE)
    assert not re.search(r"https?:|@import|url\(", project.read("report.html"))

    drawn = in_browser(project, QUESTIONS)
    first, second = drawn["rows"]
    assert first["test"] == "a" and first["cells"][2]["title"] == "2026-01-03 02:00 on runner-1: crashed"
    assert [cell["title"].rpartition(": ")[2] for cell in second["cells"]] == [
        "passed",
        "hung",
        "nothing recorded",
        "skipped",
    ]
    assert len({cell["colour"] for cell in first["cells"]}) == 4
    lefts = [cell["left"] for cell in first["cells"]]
    assert lefts == sorted(set(lefts)) == [cell["left"] for cell in second["cells"]]
    assert "2 hangs, 1 crash in 4 runs" in drawn["text"] and '<img src=x id="forged">' in drawn["text"]
    assert (drawn["foreign"], drawn["overflow"]) == (0, [0, 0])


def test_many_runs_are_drawn_by_day_each_at_its_worst(tmp_path):
    write_all(tmp_path, [Night(n / 50).hung("t") if n == 60 else Night(n / 50).ran("t") for n in range(120)])
    cli.main(["trends", str(tmp_path), "--html", str(tmp_path / "page.html")])
    assert re.findall(r'"cell (\w+)" title="2026', (tmp_path / "page.html").read_text()) == ["passed", "hung", "passed"]
