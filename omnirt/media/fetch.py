"""Fetches the bytes behind a media URL or a base64 field, within a size limit and the operator's policy."""

import asyncio
import base64
import functools
import os
import re
import socket
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import httpx

from omnirt.errors import InvalidRequestError

_MAX_REDIRECTS = 5
_HEADERS = {"User-Agent": "omnirt", "Accept": "*/*", "Accept-Encoding": "identity"}
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# `is_global` accepts both of these: protocol assignments (in older Pythons), and Azure's host agent.
_INTERNAL = (ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32"))
# Browsers leave commas in the type: data:video/webm;codecs=vp8,opus;base64,...
_BASE64_HEADER = re.compile(r"data:.{0,256}?; ?base64,", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = " \t\r\n\f\v"
# The base64 decoder holds the GIL, so even a thread must work in chunks to let the event loop run.
_CHUNK_SIZE = 1 << 18

_ssl_context = functools.cache(httpx.create_ssl_context)


@dataclass(frozen=True)
class UrlPolicy:
    """Which URLs may be read besides public ones: private addresses, and files under `local_root`."""

    allow_private: bool = False
    local_root: Path | None = None


async def fetch(
    url: str, *, policy: UrlPolicy, max_bytes: int, timeout_s: float, limit_key: str = "max_media_bytes"
) -> bytes:
    """Read a `data:`, http(s) or `file:` URL. `timeout_s` covers the whole transfer, redirects included."""
    with cite_limit_key(limit_key):
        return await _fetch(url, policy, max_bytes, timeout_s)


@contextmanager
def cite_limit_key(key: str) -> Iterator[None]:
    """Add the config key that set the limit to a `too_large` error raised inside the block."""
    try:
        yield
    except InvalidRequestError as error:
        if error.code != "too_large":
            raise
        raise InvalidRequestError(f"{error.cause} (limits.{key})", error.param, error.code) from None


async def _fetch(url: str, policy: UrlPolicy, max_bytes: int, timeout_s: float) -> bytes:
    url = url.lstrip()
    scheme = url[:6].lower()
    if scheme.startswith("data:"):
        if len(url) <= _CHUNK_SIZE:
            return _read_data_url(url, max_bytes)
        return await asyncio.to_thread(_read_data_url, url, max_bytes)
    try:
        async with asyncio.timeout(timeout_s):
            if scheme.startswith("file:"):
                return await asyncio.to_thread(_read_file, url, policy.local_root, max_bytes)
            if scheme.startswith(("http:", "https:")):
                return await _download(httpx.URL(url.rstrip()), policy, max_bytes, timeout_s)
    except TimeoutError:
        raise _failed(f"it took longer than the limit of {timeout_s:g} s") from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, zlib.error) as error:
        raise _failed(getattr(error, "strerror", None) or str(error) or type(error).__name__) from None
    raise _not_allowed("a media URL must begin with data:, http://, https:// or file://")


def decode_base64(text: str, *, max_bytes: int) -> bytes:
    """Decode either alphabet, with or without padding, whitespace or a `data:` prefix."""
    text = text.lstrip()
    end = max(0, len(text) - _CHUNK_SIZE) + len(
        text[-_CHUNK_SIZE:].rstrip(_WHITESPACE + "=")
    )  # avoids copying all of it
    start = header.end() if (header := _BASE64_HEADER.match(text)) else 0
    pieces, rest, size = [], b"", 0
    try:
        for offset in range(start, end, _CHUNK_SIZE):
            piece = text[offset : min(offset + _CHUNK_SIZE, end)].encode("ascii")
            digits = rest + piece.translate(_FROM_URL_SAFE, _WHITESPACE.encode())
            if b"=" in digits:
                raise ValueError("it has padding before its end")
            whole = len(digits) // 4 * 4
            rest = digits[whole:]
            size += whole // 4 * 3
            if size + len(rest) * 3 // 4 > max_bytes:
                raise _too_large(max_bytes, f"about {(end - start) * 3 // 4}")
            pieces.append(base64.b64decode(digits[:whole], validate=True))
        pieces.append(base64.b64decode(rest + b"=" * (-len(rest) % 4), validate=True))
    except ValueError as error:
        raise InvalidRequestError(f"the data is not valid base64: {error}", code="invalid_media") from None
    return b"".join(pieces)


def is_public(address: IPv4Address | IPv6Address) -> bool:
    """Whether this is one host on the internet. An IPv4 address wrapped in IPv6 is judged as itself."""
    if isinstance(address, IPv6Address):
        wrapped = IPv4Address(address.packed[-4:]) if address in _NAT64 else address.ipv4_mapped or address.sixtofour
        return is_public(wrapped) if wrapped else address in _GLOBAL_UNICAST and address.is_global
    return address.is_global and not address.is_multicast and not any(address in net for net in _INTERNAL)


def _read_data_url(url: str, max_bytes: int) -> bytes:
    if _BASE64_HEADER.match(url):
        return decode_base64(
            b"".join(_unquote_chunks(url)).decode("latin-1") if "%" in url else url, max_bytes=max_bytes
        )
    _, comma, body = url.partition(",")
    if not comma:
        raise InvalidRequestError("a data: URL needs a comma before its data", code="invalid_media")
    data = bytearray()
    for piece in _unquote_chunks(body):
        data += piece
        if len(data) > max_bytes:
            raise _too_large(max_bytes)
    return bytes(data)


def _unquote_chunks(text: str) -> Iterator[bytes]:
    start = 0
    while start < len(text):
        end = start + _CHUNK_SIZE
        if (escape := text.find("%", end - 2, end)) >= 0:
            end = escape
        yield unquote_to_bytes(text[start:end].encode(errors="replace"))
        start = end


def _read_file(url: str, root: Path | None, max_bytes: int) -> bytes:
    if root is None:
        raise _not_allowed("file: URLs are off; start the server with --allowed-local-media-path DIR")
    parts = urlsplit(url)
    path = Path(os.path.realpath(unquote(parts.path, errors="surrogateescape")))
    if parts.netloc not in ("", "localhost") or not path.is_relative_to(root.resolve()):
        raise _not_allowed("the file is outside the folder given by --allowed-local-media-path DIR")
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode):
        raise _not_allowed("a file: URL must name a regular file")
    if status.st_size > max_bytes:
        raise _too_large(max_bytes, status.st_size)
    # These flags guard against a link or a pipe that has replaced the file since the check.
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        return file.read(status.st_size)


async def _download(url: httpx.URL, policy: UrlPolicy, max_bytes: int, timeout_s: float) -> bytes:
    for _ in range(_MAX_REDIRECTS + 1):
        addresses = await _checked_addresses(url, policy)
        # A bare transport knows no proxies, cookies or redirects, and a new one shares no connection between hosts.
        async with httpx.AsyncHTTPTransport(verify=await asyncio.to_thread(_ssl_context)) as transport:
            response = await _get(transport, url, addresses, timeout_s)
            if not response.has_redirect_location:
                return await _read_body(response, max_bytes)
        url = url.join(response.headers["Location"])
    raise _failed(f"it redirects more than {_MAX_REDIRECTS} times")


async def _checked_addresses(url: httpx.URL, policy: UrlPolicy) -> list[str]:
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 65536:
        raise _not_allowed("the URL, and each one that it redirects to, must be http(s) with a valid host and port")
    found = await asyncio.get_running_loop().getaddrinfo(url.raw_host.decode(), None, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if not policy.allow_private and not all(is_public(ip_address(address)) for address in addresses):
        raise _not_allowed(f"{url.host} is not a public address; start the server with --allow-private-media-urls")
    return addresses


async def _get(
    transport: httpx.AsyncHTTPTransport, url: httpx.URL, addresses: list[str], timeout_s: float
) -> httpx.Response:
    """Connect to a checked address, so that a second DNS lookup cannot give another. TLS still verifies the name."""
    headers = _HEADERS | {"Host": url.netloc.decode()}
    if url.userinfo:
        headers["Authorization"] = "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
    extensions = {"sni_hostname": url.raw_host.decode(), "timeout": {"connect": timeout_s / min(len(addresses), 4)}}
    cause = ""
    for address in addresses:
        request = httpx.Request("GET", url.copy_with(host=address), headers=headers, extensions=extensions)
        try:
            return await transport.handle_async_request(request)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            cause = str(error) or "timed out"
    raise _failed(f"no connection to {url.host}: {cause}")


async def _read_body(response: httpx.Response, max_bytes: int) -> bytes:
    if response.status_code != httpx.codes.OK:
        raise _failed(f"the server answered with status {response.status_code}")
    if (content_length := int(response.headers.get("Content-Length", 0))) > max_bytes:
        raise _too_large(max_bytes, content_length)
    pieces, size = [], 0
    async for piece in response.aiter_raw():  # httpx would inflate each piece without a bound.
        pieces.append(piece)
        size += len(piece)
        if size > max_bytes:
            raise _too_large(max_bytes)
    body = b"".join(pieces)
    encoding = response.headers.get("Content-Encoding", "").lower()
    if encoding in ("gzip", "x-gzip", "deflate"):
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
        body = await asyncio.to_thread(inflater.decompress, body, max_bytes + 1)
        if len(body) > max_bytes:
            raise _too_large(max_bytes)
        if not inflater.eof:
            raise _failed("its compressed body ends early")
    elif encoding in ("br", "zstd") or "," in encoding:
        raise _failed(f"its Content-Encoding, {encoding[:40]}, is not supported")
    return body


def _too_large(max_bytes: int, size: int | str | None = None) -> InvalidRequestError:
    measure = f"is {size} bytes and the limit is" if size else "is larger than the limit of"
    return InvalidRequestError(f"the media {measure} {max_bytes} bytes", code="too_large")


def _not_allowed(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, code="url_not_allowed")


def _failed(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"the URL could not be fetched: {cause}", code="url_fetch_failed")
