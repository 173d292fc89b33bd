import asyncio
import base64
import gzip
import os
import socket
from ipaddress import ip_address
from urllib.parse import quote

import pytest

from omnirt.errors import InvalidRequestError
from omnirt.media import fetch as fetch_module
from omnirt.media.fetch import UrlPolicy, decode_base64, fetch, is_public

BODY = bytes(range(256))
BASE64 = base64.b64encode(BODY).decode()
PUBLIC, PRIVATE = UrlPolicy(), UrlPolicy(allow_private=True)


def reply(body=b"", status=200, **headers):
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} X\r\n{lines}\r\n".encode() + body


class Site:
    """Sends its replies in turn and then repeats the last. None is a reply that never comes."""

    def __init__(self):
        self.replies, self.requests = [reply(BODY)], []

    async def serve(self, reader, writer):
        self.requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
        answer = self.replies[min(len(self.requests), len(self.replies)) - 1]
        if answer is None:
            await reader.read()
        else:
            writer.write(answer)
        writer.close()


@pytest.fixture
async def site():
    site = Site()
    async with await asyncio.start_server(site.serve, "127.0.0.1", 0) as server:
        site.port = server.sockets[0].getsockname()[1]
        site.url = f"http://127.0.0.1:{site.port}/a"
        yield site


@pytest.fixture
def names(monkeypatch):
    """A resolver whose names answer once each, in a world where 127.0.0.1 alone is public."""
    table, real = {}, socket.getaddrinfo

    def resolve(host, port, *args, **options):
        if host not in table:
            return real(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port)) for address in table.pop(host)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(fetch_module, "is_public", lambda address: str(address) == "127.0.0.1")
    return table


async def get(url, policy=PRIVATE, max_bytes=256, timeout_s=30):
    return await fetch(url, policy=policy, max_bytes=max_bytes, timeout_s=timeout_s)


async def assert_refused(code, cause, *args, **limits):
    with pytest.raises(InvalidRequestError, match=cause) as caught:
        await get(*args, **limits)
    assert (caught.value.code, caught.value.param) == (code, None)


def test_only_single_hosts_on_the_internet_are_public():
    public = "8.8.8.8 172.32.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808"
    other = """0.0.0.0 127.0.0.1 10.1.2.3 172.16.0.1 192.168.0.1 169.254.169.254 100.100.100.200 192.0.0.192 198.18.0.1
        168.63.129.16 224.0.0.1 255.255.255.255 :: ::1 fe80::1%eth0 fd00::1 fec0::1 ff0e::1 ::ffff:127.0.0.1
        ::127.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:7f00:1:: 2001::1"""
    assert [text for text in f"{public} {other}".split() if is_public(ip_address(text))] == public.split()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"])
async def test_a_private_address_needs_the_flag(site, host):
    await assert_refused("url_not_allowed", "--allow-private-media-urls", f"http://{host}:{site.port}/", PUBLIC)
    assert not site.requests


async def test_the_connection_goes_to_the_address_that_was_checked(site, names):
    names["media.test"] = ["127.0.0.1"]
    assert await get(f"http://me:pw@media.test:{site.port}/a b?q=1", PUBLIC) == BODY
    [request] = site.requests
    assert request.startswith("GET /a%20b?q=1 ")
    assert f"Host: media.test:{site.port}\r\n" in request and "Authorization: Basic bWU6cHc=" in request


async def test_one_private_address_among_public_ones_refuses_the_name(site, names):
    names["media.test"] = ["127.0.0.1", "127.0.0.2"]
    await assert_refused("url_not_allowed", "media.test", f"http://media.test:{site.port}/", PUBLIC)
    assert not site.requests


async def test_each_redirect_is_checked(site, names):
    site.replies = [reply(status=302, Location=f"http://127.0.0.2:{site.port}/")]
    await assert_refused("url_not_allowed", "127.0.0.2", site.url, PUBLIC)


async def test_the_next_address_is_tried_when_one_does_not_answer(site, names):
    names["media.test"] = ["127.0.0.2", "127.0.0.1"]
    assert await get(f"http://media.test:{site.port}/") == BODY


async def test_an_unknown_name_fails(names):
    await assert_refused("url_fetch_failed", "could not be fetched", "http://missing.test/")


async def test_redirects_are_followed_without_the_proxy_of_the_environment(site, monkeypatch):
    monkeypatch.setenv("http_proxy", site.url)
    monkeypatch.setenv("no_proxy", "")
    site.replies = [reply(status=301, Location="b"), reply(BODY)]
    assert await get(site.url) == BODY
    assert [request.split()[1] for request in site.requests] == ["/a", "/b"]


async def test_a_redirect_cannot_reach_a_file(site, tmp_path):
    (tmp_path / "a").write_bytes(BODY)
    site.replies = [reply(status=302, Location=(tmp_path / "a").as_uri())]
    await assert_refused("url_not_allowed", "http", site.url, UrlPolicy(True, tmp_path))


async def test_a_compressed_body_is_inflated(site):
    site.replies = [reply(gzip.compress(bytes(256)), Content_Encoding="gzip")]
    assert await get(site.url) == bytes(256)


@pytest.mark.parametrize(
    ("answer", "code", "cause"),
    [
        (reply(status=404), "url_fetch_failed", "404"),
        (reply(status=302, Location="/a"), "url_fetch_failed", "more than 5"),
        (reply(b"short", Content_Length=200), "url_fetch_failed", "200"),
        (reply(gzip.compress(bytes(99))[:-9], Content_Encoding="gzip"), "url_fetch_failed", "ends early"),
        (reply(b"?", Content_Encoding="br"), "url_fetch_failed", "br"),
        (reply(Content_Length=999), "too_large", "999 bytes and the limit is 256"),
        (reply(BODY + b"!"), "too_large", "256 bytes"),
        (reply(gzip.compress(bytes(100_000)), Content_Encoding="gzip"), "too_large", "256 bytes"),
    ],
    ids=["404", "loop", "cut", "cut gzip", "brotli", "stated size", "unstated size", "inflated size"],
)
async def test_a_bad_reply_is_refused_with_its_cause(site, answer, code, cause):
    site.replies = [answer]
    await assert_refused(code, cause, site.url)


async def test_a_server_that_stalls_is_given_up_on(site):
    site.replies = [None]
    await assert_refused("url_fetch_failed", "0.2 s", site.url, timeout_s=0.2)


@pytest.mark.parametrize("url", ["", "ftp://127.0.0.1/a", "/a.wav", "http://", "http://127.0.0.1:99999/"])
async def test_other_schemes_and_broken_urls_are_refused(url):
    await assert_refused("url_not_allowed", "http", url, PUBLIC)


async def test_files_are_read_only_under_the_allowed_folder(tmp_path):
    root, outside = tmp_path / "media", tmp_path / "media-private"
    root.mkdir()
    outside.write_bytes(BODY)
    (root / "a b").write_bytes(BODY)
    (root / "in").symlink_to("a b")
    (root / "out").symlink_to(outside)
    (tmp_path / "alias").symlink_to(root)
    os.mkfifo(root / "pipe")
    policy, url = UrlPolicy(local_root=tmp_path / "alias"), root.as_uri()

    assert await get(f"{url}/a%20b", policy) == await get(f"{url}/in", policy) == BODY
    await assert_refused("url_not_allowed", "--allowed-local-media-path DIR", f"{url}/in", PRIVATE)
    for escape in ("/out", "/../media-private", "/%2e%2e/media-private", "-private", "/../missing"):
        await assert_refused("url_not_allowed", "--allowed-local-media-path DIR", url + escape, policy)
    for special in ("/pipe", "/"):
        await assert_refused("url_not_allowed", "regular file", url + special, policy)
    for missing in ("/missing", "/%00"):
        await assert_refused("url_fetch_failed", "could not be fetched", url + missing, policy)
    await assert_refused("too_large", "256 bytes and the limit is 255", f"{url}/in", policy, max_bytes=255)


@pytest.mark.parametrize(
    "url",
    [f"data:audio/webm;codecs=opus;base64,{BASE64}", f"DATA:;BASE64,{quote(BASE64)}", f"data:,{quote(BODY)}"],
    ids=["base64", "escaped base64", "escaped bytes"],
)
async def test_a_data_url_is_read_up_to_the_limit(url):
    assert await get(url, PUBLIC) == BODY
    await assert_refused("too_large", "255 bytes", url, max_bytes=255)


async def test_a_data_url_may_list_codecs_with_commas():
    url = f"data:video/webm;codecs=vp8,opus;base64,{BASE64}"
    assert await get(url) == decode_base64(url, max_bytes=256) == BODY


@pytest.mark.parametrize(
    "spell", [lambda data: ";base64," + base64.encodebytes(data).decode(), lambda data: "," + quote(data)]
)
async def test_a_large_data_url_is_decoded_while_the_loop_runs(spell):
    data, ran = os.urandom(1_000_001), []
    asyncio.get_running_loop().call_soon(ran.append, True)
    assert await get("data:" + spell(data), max_bytes=len(data)) == data
    assert ran


@pytest.mark.parametrize(
    "text",
    [BASE64.rstrip("="), base64.urlsafe_b64encode(BODY).decode(), " " + base64.encodebytes(BODY).decode()],
    ids=["unpadded", "url-safe", "wrapped"],
)
def test_base64_is_read_in_its_common_spellings(text):
    assert decode_base64(text, max_bytes=256) == BODY


@pytest.mark.parametrize("text", ["not base64!", "AAAAA", "AA==AAAA", "é"])
def test_broken_base64_is_refused_rather_than_shortened(text):
    with pytest.raises(InvalidRequestError, match="base64") as caught:
        decode_base64(text, max_bytes=256)
    assert caught.value.code == "invalid_media"
