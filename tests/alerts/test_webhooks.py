import base64
import email.header
import json
import socket
import ssl
import time
import urllib.request

import pytest
from harness import PATIENCE_S, wait_for
from hypothesis import given, settings
from hypothesis import strategies as st
from reporting import (
    HOSTILE,
    T0,
    TEST,
    Run,
    Warnings,
    crash,
    dead_url,
    hang,
    kill,
    program,
    receiving,
    run_start,
    suspect,
)

from gputop_tests import alerts
from gputop_tests.alerts.webhooks import address, alertmanager, delivery
from gputop_tests.model import events as ev
from gputop_tests.model.errors import UserError
from gputop_tests.model.settings import Settings


@pytest.fixture
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture
def warnings():
    return Warnings()


@pytest.fixture
def start(warnings, monkeypatch):
    monkeypatch.setattr(delivery, "RETRY_DELAYS_S", (0.0,) * 4)
    monkeypatch.setattr(delivery, "CLOSE_WITHIN_S", PATIENCE_S)
    runs = []

    def start(*urls, **fields):
        runs.append(Run(*alerts.build(Settings(webhook=urls), warnings)).emit(run_start(**fields)))
        return runs[-1]

    yield start
    for run in runs:
        run.close()


@pytest.mark.parametrize(
    ("url", "kind"),
    [
        ("https://hooks.slack.com/services/T/B/x", "slack"),
        ("https://discord.com/api/webhooks/1/x", "discord"),
        ("https://discord.com/api/webhooks/1/x/slack", "slack"),
        ("https://ntfy.sh/topic", "ntfy"),
        ("ntfy+https://push.example/topic", "ntfy"),
        ("http://alerts.example:9093/api/v2/alerts", "alertmanager"),
        ("https://hooks.slack.com.example/x", "json"),
        ("json+https://ntfy.sh/topic", "json"),
    ],
)
def test_the_kind_of_receiver_is_read_from_the_url(url, kind):
    assert address.parse(url, "It").kind == kind


@pytest.mark.parametrize(
    "url",
    [
        "",
        "s3cret",
        "file:///s3cret",
        "http://",
        "http://h:s3cret/",
        "http://[s3cret/",
        "s3cret+http://h",
        "http://h/s3 cret",
    ],
)
def test_a_malformed_url_is_refused_without_being_quoted(url):
    with pytest.raises(UserError, match="not a usable URL") as refusal:
        alerts.build(Settings(webhook=(url,)), Warnings())
    assert "s3" not in str(refusal.value)


@settings(max_examples=300)
@given(st.sampled_from(["", "http://", "ntfy+https://a", "http://u:p@h/"]), st.text("ab.:/@[]?#%é\u2100 1") | st.text())
def test_any_text_is_an_ascii_url_or_a_clear_error(start, rest):
    try:
        parsed = address.parse(start + rest, "It")
    except UserError as error:
        assert str(error).startswith("It is not a usable URL")
    else:
        assert parsed.url.isascii() and parsed.url not in repr(parsed)


def test_plain_json_gets_each_event_in_order(start, receiver, warnings):
    url = receiver.url.replace("//", "//me:p%40ss@")
    start(url).emit(suspect(), ev.Cleared(id=1), hang(id=2), kill(), crash(), ev.RunEnd(exit_code=1)).close()
    assert [body["type"] for body in receiver.bodies] == ["suspect", "cleared", "hang", "kill", "crash"]
    assert {"v": 1, "test": TEST, "host": "runner-7", "run_pid": 10}.items() <= receiver.bodies[2].items()
    assert receiver.requests[0].headers["Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert warnings == []


def test_a_healthy_run_sends_nothing(start, receiver, warnings):
    start(receiver.url).emit(ev.WorkerEnd(worker="gw0"), ev.RunEnd(exit_code=0)).close()
    assert (receiver.requests, warnings) == ([], [])


def test_slack_gets_one_message_for_a_hang_and_its_kill(start, receiver, monkeypatch):
    monkeypatch.delenv("GITHUB_RUN_ID", raising=False)
    monkeypatch.setenv("CI_JOB_URL", "https://ci.example/jobs/7")
    run = start(f"slack+{receiver.url}", on_hang="kill").emit(hang(summary=HOSTILE))
    receiver.wait(1)
    run.emit(ev.Cleared(id=1), hang(id=2), kill()).close()
    (text,) = (body["text"] for body in receiver.bodies)
    assert text.startswith("*gputop-tests: HANG on runner-7*") and text.endswith("https://ci.example/jobs/7")
    assert TEST in text and "It is being ended." in text
    assert "<" not in text and "&lt;!channel&gt;" in text and text.count("```") == 2


def test_discord_gets_many_incidents_in_one_message_that_fits_and_pings_nobody(start, receiver):
    receiver.answering.clear()
    run = start(f"discord+{receiver.url}").emit(crash())
    receiver.wait(1)
    run.emit(*(hang(id=n, worker=f"gw{n}", test="😀" * 900, summary="😀" * 9000) for n in range(40)))
    receiver.answering.set()
    run.close()
    _, body = receiver.bodies
    assert "40 incidents" in body["content"] and len(body["content"].encode("utf-16-le")) <= 2 * 2000
    assert body["allowed_mentions"] == {"parse": []}
    assert receiver.requests[1].headers["User-Agent"].startswith("gputop-tests/")


def test_ntfy_gets_text_and_an_encoded_title(start, receiver):
    start(f"ntfy+{receiver.url}", host="büro\r\nX-Forged: 1").emit(hang(summary="😀" * 9000)).close()
    (request,) = receiver.requests
    assert TEST in request.body.decode() and len(request.body) <= 4096
    assert "HANG on büro" in email.header.decode_header(request.headers["X-Title"])[0][0].decode()
    assert request.headers["X-Priority"] == "4" and "X-Forged" not in request.headers


@pytest.mark.parametrize("limit", [({"Retry-After": "1"}, b""), ({}, b'{"retry_after": 1.0}')])
def test_retries_go_on_until_delivery_and_obey_a_rate_limit(start, receiver, warnings, limit):
    receiver.replies += [(503, {"Retry-After": "nonsense"}, b""), (429, *limit)]
    began = time.monotonic()
    start(receiver.url).emit(hang()).close()
    assert len(receiver.requests) == 3 and time.monotonic() - began >= 1
    assert warnings == []


@pytest.mark.parametrize("status", [404, 302])
def test_a_refusal_or_redirect_is_one_warning_and_no_retry(start, receiver, warnings, status):
    receiver.replies += [(status, {"Location": receiver.url}, receiver.url.encode())] * 2
    start(receiver.url).emit(hang(), kill()).close()
    assert len(receiver.requests) == 2
    assert len(warnings) == 1 and f"HTTP {status}" in warnings[0] and "s3cret" not in warnings[0]


def test_a_dead_receiver_is_reported_before_it_is_needed_and_only_once(start, receiver, warnings):
    with dead_url() as url:
        run = start(receiver.url, url)
        wait_for(lambda: warnings)
        run.emit(hang()).close()
    assert len(receiver.requests) == 1
    assert len(warnings) == 1 and warnings[0].startswith("Webhook 2 (json) is not taking alerts: connection refused")
    assert "127.0.0.1" not in warnings[0]


def test_a_receiver_that_never_answers_holds_up_neither_events_nor_the_exit(start, receiver, warnings, monkeypatch):
    monkeypatch.setattr(delivery, "CLOSE_WITHIN_S", 0.1)
    receiver.answering.clear()
    run = start(receiver.url).emit(hang())
    receiver.wait(1)
    run.emit(kill(), ev.RunEnd(exit_code=1)).close()
    assert len(warnings) == 1 and "had not answered" in warnings[0]


def test_https_needs_a_trusted_certificate(project, start, warnings, monkeypatch):
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", "key.pem"]
    project.call([program("openssl"), "req", "-x509", *subject, *key, "-out", "cert.pem"]).check_returncode()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(project.folder / "cert.pem", project.folder / "key.pem")
    with receiving(tls) as receiver:
        start(receiver.url).emit(hang()).close()
        assert receiver.requests == [] and "certificate is not trusted" in warnings.pop()
        monkeypatch.setenv("SSL_CERT_FILE", str(project.folder / "cert.pem"))
        start(receiver.url).emit(hang()).close()
    assert len(receiver.requests) == 1 and warnings == []


def test_an_open_alert_is_sent_again_with_the_same_labels(monkeypatch):
    monkeypatch.setattr(alertmanager, "RESEND_EVERY_S", 0)
    outbox, verdict = alertmanager.AlertmanagerOutbox(), hang()
    outbox.add(verdict, Run().emit(run_start(), verdict).state)
    (first,) = json.loads(outbox.take().body)
    later = wait_for(lambda: [each for each in json.loads(outbox.take().body) if each["endsAt"] > first["endsAt"]])
    assert (later[0]["labels"], later[0]["startsAt"]) == (first["labels"], first["startsAt"])


def test_the_real_alertmanager_fires_resolves_and_passes_on_a_killed_hang(project, start, receiver, warnings):
    binary = program("prometheus-alertmanager", "alertmanager")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        listen = f"127.0.0.1:{free.getsockname()[1]}"
    route = {"receiver": "r", "group_by": ["alertname"], "group_wait": "1s"}
    receivers = [{"name": "r", "webhook_configs": [{"url": receiver.url}]}]
    project.write("am.yml", json.dumps({"route": route, "receivers": receivers}))
    flags = ["--config.file=am.yml", "--storage.path=am", f"--web.listen-address={listen}", "--cluster.listen-address="]
    project.start([binary, *flags])
    wait_for(lambda: "Listening" in project.read("log.err"), lambda: project.read("log.err"))

    def firing():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{listen}/api/v2/alerts") as reply:
            return sorted((each["labels"]["alertname"], each["labels"]["worker"][:3]) for each in json.load(reply))

    run = start(f"alertmanager+http://{listen}").emit(suspect(worker="gw2", test=HOSTILE))
    wait_for(lambda: firing() == [("GputopSuspect", "gw2")], firing)
    run.emit(ev.Cleared(id=1), hang(id=2), kill(), crash(), ev.RunEnd(time=T0 + 99, exit_code=1)).close()
    assert firing() == [("GputopCrash", "gw1"), ("GputopHang", "gw0")]
    (notice,) = wait_for(lambda: [b for b in receiver.bodies if b["groupLabels"]["alertname"] == "GputopHang"])
    assert notice["status"] == "firing" and notice["commonLabels"]["test"] == TEST
    assert warnings == []
