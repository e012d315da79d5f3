import os

import pytest
from harness import MONITOR

from gputop_tests.cli import COMMANDS, demo, main, run
from gputop_tests.cli.options import MAX_PYPROJECT_BYTES, OPTIONS, Parser
from gputop_tests.model.errors import UserError
from gputop_tests.model.settings import Settings

ACTING = """
    [tool.gputop-tests]
    hang-after = "5 minutes"
    hang-hook = "./hook.sh"
    webhook = "https://example.invalid/x"
    on-hang = "kill"
    on-suspect = "kill"
    test-timeout = 1
    deadline = 1
    slow-factor = 2
    out = "here"
    metrics-file = "notes.txt"
    log = "private.log"
    ssh = "host"
    ssh-config = "proxy"
"""


def settings_of(command, *arguments):
    parser = Parser(command, "", "", OPTIONS)
    return parser.settings(parser.parse_args(arguments))


@pytest.fixture
def checkout(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(os, "environ", project.env)
    return project


def test_a_flag_beats_the_environment_which_beats_the_file(checkout):
    assert settings_of("run").hang_after == 60
    checkout.write("pyproject.toml", '[tool.gputop-tests]\nhang-after = "1h30m"')
    assert checkout.call([*MONITOR, "run", "--out=out", "--", "true"]).returncode == 0
    assert checkout.first("run_start")["hang_after_s"] == 5400
    checkout.env["GPUTOP_HANG_AFTER"] = "5m"
    assert settings_of("run").hang_after == 300
    assert settings_of("run", "--hang-after=90").hang_after == 90


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(checkout, encoding):
    (checkout.folder / "pyproject.toml").write_bytes("[tool.gputop-tests]\r\nhang_after = 7\r\n".encode(encoding))
    assert settings_of("run").hang_after == 7


@pytest.mark.parametrize(
    ("flags", "file", "words"),
    [
        (["--hang-after=soon"], "", "--hang-after: 'soon' is not a time"),
        (["--on-hang=explode"], "", "neither dump nor kill"),
        (["--readonly", "--deadline=1"], "", "cannot go with --deadline"),
        (["--readonly", "--on-suspect=kill"], "", "cannot go with --on-suspect kill"),
        (["--patience=30s"], "", "--patience (30 s) is shorter than --hang-after (60 s)"),
        ([], '[tool.gputop-tests]\nhousekeeping = [""]', "the pattern is empty"),
        (["--webhok=https://example.invalid/hunter2"], "", "--webhok"),
        (["--webhook=hunter2"], "", "webhook"),
        ([], "[tool.gputop-tests]\nhang-afer = 3", "no key 'hang-afer'"),
        ([], "[tool.gputop-tests\n", "not valid TOML"),
    ],
)
def test_bad_usage_names_its_cause_and_starts_nothing(checkout, monkeypatch, capfd, flags, file, words):
    monkeypatch.setattr(run, "run", lambda *_: pytest.fail("the command was started"))
    checkout.write("pyproject.toml", file)
    assert main(["run", *flags, "--", "true"]) == 125
    (line,) = capfd.readouterr().err.splitlines()
    assert words in line
    assert "hunter2" not in line


@pytest.mark.parametrize(("arguments", "code"), [(["run"], 125), (["pytest"], 2), (["report", "nowhere"], 2)])
def test_exit_codes_for_bad_usage(project, arguments, code):
    done = project.call([*MONITOR, *arguments])
    assert (done.returncode, done.stderr.count("\n")) == (code, 1)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_with_examples(capsys, command):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([command, "--help"])
    assert f"gputop-tests {command}" in capsys.readouterr().out.partition("examples:")[2]


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"run"}))
def test_only_run_acts_on_what_a_checkout_says(checkout, capfd, command):
    checkout.write("pyproject.toml", ACTING)
    assert settings_of(command) == Settings(hang_after=300)
    assert "is only for 'run'. To use it here, give --hang-hook" in capfd.readouterr().err
    assert settings_of(command, "--on-hang=kill").on_hang == "kill"
    assert settings_of("run").hang_hook == "./hook.sh"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        pytest.param("log = " + "[" * 5000 + "]" * 5000, "too deeply", id="lists"),
        pytest.param("log = " + "{a=" * 5000 + "1" + "}" * 5000, "too deeply", id="tables"),
        pytest.param("a." * 400_000 + "a = 1", "too deeply", id="key"),
        pytest.param("[" + '"\\"" . ' * 100_000 + "a]", "too deeply", id="header"),
        pytest.param("log = [['a']]", "a plain list", id="list-in-list"),
        pytest.param("hang-after = " + "9" * 5000, "pyproject.toml", id="number"),
        pytest.param(f"on-hang = '{'x' * 100_000}'", "neither dump nor kill", id="value"),
        pytest.param("#" * MAX_PYPROJECT_BYTES, "larger than the limit", id="size"),
    ],
)
def test_a_pyproject_past_the_limits_gets_a_short_refusal(checkout, text, words):
    checkout.write("pyproject.toml", f"[tool.gputop-tests]\n{text}")
    with pytest.raises(UserError, match=words) as refusal:
        settings_of("run")
    assert len(str(refusal.value)) < 1000


def test_an_action_in_another_letter_case(checkout):
    assert settings_of("run", "--on-hang=KILL").on_hang == "kill"


def test_a_pyproject_that_is_a_pipe_is_not_read(checkout):
    os.unlink("pyproject.toml")
    os.mkfifo("pyproject.toml")
    assert settings_of("attach") == Settings()


@pytest.mark.parametrize(
    ("flags", "action"), [([], "kill"), (["--on-hang=dump"], "dump"), (["--readonly"], "dump")], ids=str
)
def test_a_headless_demo_kills_unless_told_otherwise(checkout, monkeypatch, capfd, flags, action):
    monkeypatch.setattr(demo, "run_demo", lambda settings: settings.on_hang)
    checkout.write("pyproject.toml", "[tool.gputop-tests]\ndeadline = 1")
    assert demo.main(["--headless", *flags]) == action
    assert capfd.readouterr().err.count("is only for 'run'") == 1


def test_the_demo_gives_its_own_defaults_once(capsys):
    with pytest.raises(SystemExit):
        demo.main(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "before a verdict (default 6s)" in text and text.count("6s") == 1
