import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputop_tests.diagnosis.progress.repeats import MAX_CYCLE, RepeatingOutput


def fed(chunks, every_s=1.0):
    output = RepeatingOutput()
    for tick, chunk in enumerate(chunks):
        output.feed(chunk, tick * every_s)
    return output


def word(number):
    return "".join("ghijklmnop"[int(digit)] for digit in str(number))


@pytest.mark.parametrize(
    "line",
    [
        lambda n: (
            f"WARNING: Retrying (Retry(total={20 - n})) after <Connection object at {0x7F3A0BC0 + n * 0xAB:#x}>\n"
        ),
        lambda n: f"[Mon Mar {n + 1:2} 10:{n:02}:59 {'AM' if n < 9 else 'PM'}] no lease, next in {n * 130}ms\r\n",
        lambda n: f"\x1b[33mrequest {n * 0x1F3D5B79A1:012x} failed\x1b[0m\n",
        lambda n: f"\rconnecting {'|/-'[n % 3]} {n} s",
        lambda n: "." if n else "Waiting for the server",
    ],
)
def test_counters_times_and_addresses_do_not_make_a_line_new(line):
    output = fed(line(n) for n in range(20))
    assert output.repeating(19.5, for_s=10)
    assert output.repeating(19.5, for_s=30) is None


def test_the_most_telling_line_of_a_cycle_is_quoted():
    output = fed(f"Traceback:\n  File x.py\nRetrying, attempt {n}\nsleep 1\n" for n in range(20))
    assert output.repeating(20, for_s=10) == "Retrying, attempt 19"


def test_lines_split_across_chunks_still_repeat():
    text = "".join(f"cannot reach the licence server (try {n})\n" for n in range(10, 40))
    output = fed((text[at : at + 7] for at in range(0, len(text), 7)), every_s=0.1)
    assert output.repeating(len(text) / 70, for_s=10) == "cannot reach the licence server (try 39)"


def test_new_words_end_the_loop():
    assert fed([*["again\n"] * 20, "connected\n"]).repeating(21, for_s=10) is None
    assert fed(f"compiling {word(n)}\n" for n in range(20)).repeating(20, for_s=5) is None


def test_a_burst_of_equal_lines_before_a_silence_is_no_loop():
    assert fed(["deprecated\n" * 50] * 5, every_s=0.2).repeating(60, for_s=60) is None
    assert fed(["again\n"] * 40).repeating(60, for_s=60) is None


def test_back_off_is_still_a_loop():
    output = RepeatingOutput()
    for at_s in (0, 1, 3, 7, 15, 31):
        output.feed("retrying\n", at_s)
    assert output.repeating(62, for_s=60) == "retrying"


def test_a_cycle_longer_than_the_limit_counts_as_new():
    def cycle(length):
        return fed([f"{word(n % length)}\n" for n in range(5 * length)], every_s=10 / length)

    assert cycle(MAX_CYCLE).repeating(50, for_s=20)
    assert cycle(MAX_CYCLE + 1).repeating(50, for_s=20) is None


def test_a_flood_is_judged_by_its_end():
    assert fed("device busy\n" * (50_000 + n) for n in range(20)).repeating(20, for_s=10) == "device busy"


@settings(max_examples=60)
@given(st.text(max_size=200))
def test_whatever_repeats_is_quoted_as_one_safe_line(text):
    quote = fed([f"{text}\nagain\n"] * 20).repeating(20, for_s=10)
    assert quote
    assert not set(quote) & set("\x1b\r\n")


@pytest.mark.parametrize(
    ("pieces", "rises"),
    [
        (["Loading shards: 1/8\n", "Loading shards: 2/8\n"], True),
        (["\r 10%|#   | 4/40 [00:04<00:36]", "\r 12%|##  | 5/40 [00:05<00:35]"], True),
        (["12:00:01 step 3 of 9\n", "12:00:07 step 4 of 9\n"], True),
        (["batch 2/2\n", "batch 1/2\n", "batch 2/2\n"], True),
        (["retry 3/3\n", "retry 1/3\n", "retry 2/3\n"], False),
        (["queue 5/64\n", "queue 2/64\n", "queue 4/64\n"], False),
        (["0/8 ready\n", "0/8 ready\n"], False),
        (["attempt 6/5\n", "attempt 7/5\n"], False),
        (["01/12/2031 alive\n", "02/12/2031 alive\n"], False),
        (["GET /jobs/1/9\n", "GET /jobs/2/9\n"], False),
        (["waited 1.5/60.0\n", "waited 2.7/60.0\n"], False),
    ],
)
def test_only_a_count_that_nears_its_total_is_progress(pieces, rises):
    output = RepeatingOutput()
    for now_s, piece in enumerate(pieces):
        output.feed(piece, now_s)
    assert (output.counted_up_at_s == now_s) == rises
