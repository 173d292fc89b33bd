"""Origins, host names, deadlines and the bounds on uploads, on two tiny servers."""

import contextlib
import json
import resource
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.server import OMNIRT, Server, wait_until
from tests.support.slow_clients import CHAT, Sockets, descriptor_limit, is_readable, read_response, request_head

MIB = 2**20
FRIEND, STRANGER = "https://friend.example", "https://stranger.example"
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
KEYED = {"Authorization": "Bearer key"}


def padded(size, **fields):
    return json.dumps(HELLO | fields).encode().rjust(size)


@pytest.fixture(scope="module")
def local(tiny_model, tmp_path_factory):
    """It has no key, and little room for uploads."""
    config = tmp_path_factory.mktemp("local") / "deploy.yaml"
    config.write_text(f"limits: {{max_request_bytes: {12 * MIB}, max_upload_bytes: {24 * MIB}}}")
    with Server(tiny_model, "--allowed-host", "AI.example:8443", "--deploy-config", config) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def keyed(tiny_model, tmp_path_factory):
    """It has a short client timeout, and is started with a low soft limit on open files."""
    config = tmp_path_factory.mktemp("keyed") / "deploy.yaml"
    config.write_text("limits: {client_timeout_s: 1}")
    flags = ["--allowed-origin", "https://Friend.example:443/", "--deploy-config", config]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.support.server.OMNIRT", ["sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh", *OMNIRT])
        server = Server(tiny_model, *flags, key="key")
    with server:
        yield server
        assert "Traceback" not in server.log


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


@pytest.mark.parametrize("origin", [STRANGER, "null", "file://", "http://127.0.0.1:1", "http://127.0.0.1", "nonsense"])
def test_page_of_another_origin_can_do_nothing(local, origin):
    headers = {"Origin": origin, "Sec-Fetch-Site": "cross-site", "Access-Control-Request-Method": "POST"}
    routes = [("POST", CHAT), ("POST", "/v1/videos"), ("POST", "/v1/audio/voices"), ("DELETE", "/v1/audio/voices/a")]
    for method, path in (*routes, ("GET", "/v1/models"), ("OPTIONS", CHAT)):
        response = local.http.request(method, path, content=json.dumps(HELLO), headers=headers)
        assert refusal(response) == (403, "origin_not_allowed") and "--allowed-origin" in response.text
        assert "access-control-allow-origin" not in response.headers


def test_null_origin_does_not_match_a_missing_host(local):
    with Sockets(local.url) as sockets:
        assert read_response(sockets.open(b"GET /v1/models HTTP/1.0\r\nOrigin: null\r\n\r\n"))[0] == 403


def test_own_page_is_served_also_through_a_proxy(local):
    for headers in (
        {"Origin": local.url},
        {"Origin": "https://ai.example", "Host": "ai.example:443"},
        {"Origin": "https://public.example", "Sec-Fetch-Site": "same-origin"},
    ):
        assert local.http.post(CHAT, json=HELLO, headers=headers).status_code == 200


def test_allowed_origin_gets_a_preflight_without_the_key_and_can_read_answers_and_errors(keyed):
    preflight_headers = {
        "Access-Control-Request-Method": "DELETE",
        "Access-Control-Request-Headers": "authorization,x-stainless-os",
    }
    preflight = httpx.options(keyed.url + CHAT, headers={"Origin": FRIEND, **preflight_headers}, trust_env=False)
    assert preflight.is_success and "DELETE" in preflight.headers["access-control-allow-methods"]
    assert preflight.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
    responses = [
        keyed.http.post(CHAT, json=HELLO | {"stream": True}, headers={"Origin": FRIEND}),
        keyed.http.post(CHAT, json={}, headers={"Origin": FRIEND}),
        keyed.http.post(CHAT, json=HELLO, headers={"Origin": FRIEND, "Authorization": "Bearer guess"}),
        keyed.http.get("/nowhere", headers={"Origin": FRIEND}),
    ]
    assert [response.status_code for response in responses] == [200, 400, 401, 404]
    for response in (preflight, *responses):
        assert response.headers["access-control-allow-origin"] == FRIEND and "Origin" in response.headers["vary"]
    for response in responses:
        exposed = response.headers["access-control-expose-headers"].split(", ")
        assert {"X-Request-Id", "X-Omnirt-Ignored", "Retry-After"} <= {*exposed}
    for origin in (STRANGER, f"{FRIEND}:8443", f"{FRIEND}.stranger.example", "http://friend.example"):
        assert refusal(keyed.http.options(CHAT, headers={"Origin": origin, **preflight_headers})) == (
            403,
            "origin_not_allowed",
        )


@pytest.mark.parametrize(
    "host", ["stranger.example:8000", "localhost.stranger.example", "127.0.0.1.example", "a.ai.example", "a@localhost"]
)
def test_local_server_without_a_key_refuses_a_foreign_host_name(local, keyed, host):
    headers = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
    for path in ("/v1/models", "/v1/videos", "/", "/metrics", "/health"):
        response = local.http.get(path, headers=headers)
        assert refusal(response) == (403, "host_not_allowed") and "--allowed-host" in response.text
    assert all(local.http.get(probe, headers=headers).is_success for probe in ("/health/live", "/health/ready"))
    assert keyed.http.get("/v1/models", headers=headers).is_success


def test_websocket_under_a_foreign_host_name_is_refused(local):
    with Sockets(local.url) as sockets, pytest.raises(InvalidStatus) as refused:
        connect("ws://stranger.example/v1/realtime", sock=sockets.open(), origin="http://stranger.example", proxy=None)
    assert json.loads(refused.value.response.body)["error"]["code"] == "host_not_allowed"


@pytest.mark.parametrize("host", ["LOCALHOST:9", "localhost.", "app.localhost", "[::1]:80", "0.0.0.0", "ai.example"])
def test_own_and_allowed_host_names_are_served_on_any_port(local, host):
    assert local.http.get("/v1/models", headers={"Host": host}).is_success


@pytest.mark.parametrize(("flag", "value"), [("--allowed-origin", "a.example"), ("--allowed-host", "http://a.example")])
def test_name_that_could_never_match_is_refused_at_start(flag, value):
    result = subprocess.run([*OMNIRT, "serve", "missing", flag, value], capture_output=True, text=True)
    assert result.returncode == 2 and f"'{value}' is no" in result.stderr


def test_server_and_worker_raise_their_soft_limit_on_open_files(keyed):
    for pid in (keyed.process.pid, keyed.worker().pid):
        soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        assert soft >= min(hard, 2**16)


def test_silent_and_dribbling_clients_are_dropped(keyed):
    """Each trickles bytes until it is dropped, with pauses far shorter than the timeout."""

    def dribble(connection, data=b"a"):
        def dropped():
            with contextlib.suppress(ConnectionError):
                if not is_readable(connection):
                    connection.sendall(data)
                    return False
            return True

        wait_until(dropped, "the drop", 30)
        with contextlib.suppress(ConnectionError):
            return connection.recv(12)

    def after(request, status):
        connection = sockets.open(request)
        assert read_response(connection)[0] == status
        return connection

    with Sockets(keyed.url) as sockets, ThreadPoolExecutor(8) as pool:
        (kept := after(request_head("/health", "GET"), 200)).sendall(b"GET /")
        timeouts = [
            pool.submit(dribble, sockets.open(b"GET / HTTP/1.1\r\nX-Slow: ")),
            pool.submit(dribble, kept),
            pool.submit(dribble, sockets.open(request_head(Content_Length=9 * MIB, **KEYED), bytes(8 * MIB))),
            pool.submit(dribble, sockets.open(request_head(Transfer_Encoding="chunked", **KEYED)), b"1\r\na\r\n"),
        ]
        closings = [
            pool.submit(dribble, sockets.open(), b""),
            pool.submit(dribble, sockets.open(), b"\r\n"),
            pool.submit(dribble, after(request_head(Content_Length=MIB), 401)),
        ]
        assert [each.result() for each in timeouts] == [b"HTTP/1.1 408"] * 4
        assert not any(each.result() for each in closings)


def test_steady_upload_and_kept_connection_outlast_the_deadlines(keyed):
    body = padded(15 * 4096)
    with Sockets(keyed.url) as sockets:
        kept = sockets.open(request_head("/health", "GET"))
        assert read_response(kept)[0] == 200
        accepted, refused = (sockets.open(request_head(Content_Length=len(body), **key)) for key in (KEYED, {}))
        for at in range(0, len(body), 4096):
            time.sleep(0.1)
            for connection in (accepted, refused):
                connection.sendall(body[at : at + 4096])
        assert (read_response(accepted)[0], read_response(refused)[0]) == (200, 401)
        for connection in (kept, refused):
            connection.sendall(request_head("/health", "GET"))
            assert read_response(connection)[0] == 200


def test_at_the_limit_working_requests_are_kept_and_probes_are_answered(local):
    endless = padded(0, max_tokens=None, ignore_eos=True)
    with descriptor_limit(local, 128), Sockets(local.url) as sockets:
        working = []
        for _ in range(28):
            working.append(connection := sockets.open(request_head(Content_Length=len(endless), Expect="100-continue")))
            assert connection.recv(100).startswith(b"HTTP/1.1 100")
            connection.sendall(endless)
        status, error = read_response(sockets.open(request_head(Content_Length=1)))
        assert status == 429 and b"all 28 connections" in error
        assert local.http.get("/health/ready").is_success and not any(map(is_readable, working))
    local.wait_idle()


def test_pipelined_requests_are_answered_up_to_a_limit(local):
    def answered(count):
        received, connection = (
            b"",
            sockets.open(request_head("/health/live", "GET") * count + request_head(Connection="close")),
        )
        with contextlib.suppress(ConnectionError):
            while data := connection.recv(MIB):
                received += data
        return received.count(b"alive")

    with Sockets(local.url) as sockets:
        assert answered(100) == 100 and answered(1000) < 1000


def test_headers_and_trailers_cannot_grow_without_end(local):
    with Sockets(local.url) as sockets:
        assert read_response(sockets.open(request_head("/health", "GET", Cookie="a" * 60_000)))[0] == 200
        status, body = read_response(sockets.open(b"GET / HTTP/1.1\r\nCookie: " + b"a" * 2**16))
        assert (status, json.loads(body)["error"]["code"]) == (431, "headers_too_large")
        with pytest.raises(ConnectionError):
            sockets.open(request_head(Transfer_Encoding="chunked"), b"0\r\nTrailer: ").sendall(b"a" * 64 * MIB)


def test_stalled_uploads_give_way_to_one_that_is_moving(local):
    body = padded(11 * MIB)
    with Sockets(local.url) as sockets:
        stalled = [sockets.open(request_head(Content_Length=len(body)), body[:-1]) for _ in range(2)]
        time.sleep(0.5)
        assert not any(map(is_readable, stalled))
        assert local.http.post(CHAT, content=body).status_code == 200
        (evicted,) = filter(is_readable, stalled)
        status, error = read_response(evicted)
        assert status == 429 and b"uploads together exceed" in error
        stalled.remove(evicted)
        stalled[0].sendall(body[-1:])
        assert read_response(stalled[0])[0] == 200


def test_large_body_waits_for_memory_and_smaller_ones_pass_it(local):
    with Sockets(local.url) as sockets:
        running = sockets.open(request_head(Content_Length=9 * MIB), padded(9 * MIB, max_tokens=None, ignore_eos=True))
        wait_until(lambda: local.metric("num_requests_running"), "the endless request", 60)
        waiting = sockets.open(request_head(Content_Length=9 * MIB), padded(9 * MIB))
        for _ in range(3):
            assert local.http.post(CHAT, content=padded(3 * MIB)).status_code == 200
        assert not is_readable(waiting)
        running.close()
        assert read_response(waiting)[0] == 200


def test_upload_that_cannot_be_spooled_gets_the_cause_and_the_next_is_served(local):
    before = resource.prlimit(local.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(local.process.pid, resource.RLIMIT_FSIZE, (MIB, before[1]))
    try:
        response = local.http.post(CHAT, content=padded(4 * MIB))
    finally:
        resource.prlimit(local.process.pid, resource.RLIMIT_FSIZE, before)
    assert refusal(response) == (507, "storage_error") and "TMPDIR" in response.text
    assert local.http.post(CHAT, content=padded(4 * MIB)).status_code == 200
