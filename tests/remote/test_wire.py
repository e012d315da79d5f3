import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputop_tests.model.codec import BadLine
from gputop_tests.model.errors import UserError
from gputop_tests.model.settings import Settings
from gputop_tests.remote import wire
from gputop_tests.remote.connection import Route

seeded = settings(max_examples=150)


@seeded
@given(st.lists(st.tuples(st.binary(max_size=30), st.text(max_size=30)), max_size=6), st.integers(1, 50))
def test_messages_survive_any_noise_and_any_cut(pieces, step):
    stream = b"".join(noise + wire.pack("hooked", text, 7) for noise, text in pieces)
    unpacker = wire.Unpacker()
    messages = [each for at in range(0, len(stream), step) for each in unpacker.feed(stream[at : at + step])]
    assert [(each.run, each.read(str)) for each in messages] == [(7, text) for _, text in pieces]


@seeded
@given(st.binary(max_size=40) | st.dictionaries(st.sampled_from(["name", "text"]), st.none() | st.text(max_size=5)))
def test_a_body_is_read_or_refused(body):
    message = wire.Message("evidence", 1, body if isinstance(body, bytes) else json.dumps(body).encode())
    try:
        evidence = message.read(wire.Evidence)
    except BadLine:
        assert not isinstance(body, dict) or len(body) < 2 or None in body.values()
    else:
        assert (evidence.name, evidence.text) == (body["name"], body["text"])


def test_an_overlong_line_is_dropped_whole():
    unpacker = wire.Unpacker()
    assert unpacker.feed(b"@gputop event 1 " + b"x" * wire.MAX_LINE_BYTES) == []
    messages = unpacker.feed(b"@gputop bye 0 null\n" + wire.pack("beat"))
    assert [each.kind for each in messages] == ["beat"]
    assert unpacker.dropped == 1


def test_the_largest_evidence_fits_a_line():
    evidence = wire.Evidence("evidence/001-gw0-hang.txt", "\U0001f600" * wire.MAX_EVIDENCE_CHARACTERS)
    (message,) = wire.Unpacker().feed(wire.pack("evidence", evidence, 1))
    assert message.read(wire.Evidence) == evidence


@pytest.mark.parametrize("host", ["-oProxyCommand=true", "", "a b", "a;b", "$(a)", "a\nb", "a`b`"])
def test_what_is_not_a_host_is_refused(host):
    with pytest.raises(UserError, match="is not a host"):
        Route.ssh(host, None)


@pytest.mark.parametrize("host", ["runner-7", "ci@gpu.example", "ssh://ci@[::1]:2222"])
def test_a_host_is_the_last_word_before_the_shell(host):
    assert Route.ssh(host, None).command(may_prompt=False)[-3:] == ["--", host, "sh"]


@pytest.mark.parametrize("prefix", ["", "  ", "docker exec 'open"])
def test_a_prefix_must_name_a_command(prefix):
    with pytest.raises(UserError, match="--exec"):
        Route.through(prefix)


def test_the_far_side_gets_the_settings_but_no_webhook_or_hook():
    shared = Settings(on_hang="kill", housekeeping=("a",), log=(Path("logs"),), hook_timeout=5, out=Path("far"))
    line = wire.pack("watch", wire.Orders.of(shared._replace(webhook=("hunter2",), hang_hook="hunter2"), 7, False))
    (message,) = wire.Unpacker().feed(line)
    orders = message.read(wire.Orders)
    assert (orders.settings(Path("far")), orders.has_hook, b"hunter2" in line) == (shared, True, False)
