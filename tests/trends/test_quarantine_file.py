import pytest
from made_nights import Night

from gputop_tests import cli


@pytest.fixture
def quarantine(tmp_path, capsys):
    night = Night(0).hung("t::hangs[a #1]").start("t::crashes").crash("t::crashes").ran("t::fails", 1, "failed")
    night.start("t::slow").kill("t::slow", "test-timeout").hung("t::two\nlines")
    night.verdict("t.py", phase="collection").kill("t.py", "hang").verdict(None, phase="exit").write(tmp_path / "out")

    def quarantine(before=None):
        path = tmp_path / "list.txt"
        if before is not None:
            path.write_bytes(before)
        code = cli.main(["trends", str(tmp_path / "out"), "--quarantine", str(path)])
        return code, path.read_bytes(), capsys.readouterr().err

    return quarantine


def test_a_new_list_has_the_tests_that_hung_or_crashed_and_writing_again_adds_nothing(quarantine):
    code, written, said = quarantine()
    assert (code, written) == (0, b"t::hangs[a #1]\nt::crashes\n")
    assert "Added 2 tests" in said and "cannot be written as a line" in said
    assert quarantine()[1] == written


@pytest.mark.parametrize(
    ("before", "added"),
    [
        (b"\xef\xbb\xbft::crashes \r\n\r\n# caf\xc3\xa9\r\nt::ours", b"\r\nt::hangs[a #1]\r\n"),
        (b"# t::crashes was mended in March\n#t::hangs\n", b"t::hangs[a #1]\n"),
        (b"#t::crashes\n  t::hangs[a #1]", b""),
    ],
)
def test_what_the_team_wrote_stays_byte_for_byte(quarantine, before, added):
    assert quarantine(before)[:2] == (0, before + added)


def test_a_list_in_another_encoding_is_left_alone(quarantine):
    code, written, said = quarantine("t::ours\n".encode("utf-16"))
    assert (code, written) == (2, "t::ours\n".encode("utf-16")) and "not UTF-8" in said
