"""The `omnirt serve` command: it builds the runtime and runs the HTTP server on it."""

import ipaddress
import logging
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Exit, Option

from omnirt import logs
from omnirt.cli.flags import DeploymentFlags, with_deployment_flags
from omnirt.cli.plan import describe_plan
from omnirt.config.schema import INIT_TIMEOUT_S
from omnirt.errors import ConfigError, OmnirtError
from omnirt.importing import gc_paused
from omnirt.server.http.connections import raise_soft_limit
from omnirt.server.options import ServerOptions, SpeechFormat, StreamForm, host_name, normal_origin

logger = logging.getLogger(__name__)


@with_deployment_flags
def serve(
    flags: DeploymentFlags,
    host: Annotated[str, Option(help="0.0.0.0 opens the server to other machines.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="OMNIRT_API_KEY", help="Required of callers of /v1.")] = None,
    served_model_name: Annotated[str | None, Option(help="The name in /v1/models and in replies.")] = None,
    data_dir: Annotated[
        Path | None, Option(file_okay=False, help="For voices and video jobs.", show_default="$XDG_DATA_HOME/omnirt")
    ] = None,
    allowed_local_media_path: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="Allow file: URLs under this folder.")
    ] = None,
    allow_private_media_urls: Annotated[
        bool, Option("--allow-private-media-urls", help="Allow media URLs on loopback and private networks.")
    ] = False,
    allowed_origin: Annotated[
        list[str] | None, Option(help="Let web pages of this origin call the server; * for any. May be repeated.")
    ] = None,
    allowed_host: Annotated[
        list[str] | None, Option(help="Answer to this host name too, as behind a proxy; * for any. May be repeated.")
    ] = None,
    audio_stream_form: Annotated[
        StreamForm, Option(help="Where streamed chat audio goes. auto: openai if the request has audio.voice.")
    ] = ServerOptions.audio_stream_form,
    speech_format: Annotated[
        SpeechFormat, Option(help="Of /v1/audio/speech, when a request names none.")
    ] = ServerOptions.speech_format,
    init_timeout: Annotated[float, Option(min=0.1, help="Seconds for loading, downloads aside.")] = INIT_TIMEOUT_S,
    drain_timeout: Annotated[
        float, Option(min=0, max=86400, help="Seconds that running requests get after SIGTERM.")
    ] = ServerOptions.drain_timeout_s,
    log_format: Annotated[logs.Format, Option(envvar=logs.FORMAT_VARIABLE, help="json: one object a line.")] = "text",
    otlp_traces_endpoint: Annotated[
        str | None, Option(help="Send spans to this OTLP/HTTP URL, such as http://collector:4318/v1/traces.")
    ] = None,
    omni: Annotated[bool, Option("--omni", hidden=True)] = False,  # This and the next are vLLM-Omni's, and do nothing.
    log_stats: Annotated[bool, Option("--log-stats", hidden=True)] = False,
) -> None:
    """Serve a model, or a cascade of --asr, --llm and --tts, through the OpenAI API."""
    origins, hosts = tuple(map(_parse_origin, allowed_origin or ())), tuple(map(_parse_host, allowed_host or ()))
    if api_key is None and os.environ.get("OMNIRT_API_KEY") == "":
        raise ConfigError("OMNIRT_API_KEY is empty, which would let anyone call; give it a key, or unset it")
    raise_soft_limit()
    os.environ[logs.FORMAT_VARIABLE] = log_format
    logs.configure("")
    logger.info("Starting omnirt")
    from omnirt.engine.workers.process import prespawn_worker, reconcile_prespawned

    with _log_failure(log_format), prespawn_worker() as prespawned, ExitStack() as stack:
        # The heavy imports come after the worker has been spawned, so that both processes import torch at once.
        with gc_paused():
            from omnirt.engine.planning.deployment import require_sources
            from omnirt.platforms.discovery import load_platform

            platform = load_platform(flags.device)
            deployment, sources = flags.resolve(platform.name)
            for line in deployment.ignored_keys:
                logger.warning("Ignored: %s", line)
            reconcile_prespawned(prespawned, deployment, platform)

            import uvloop

            from omnirt.engine.observability.spans import exporting_spans
            from omnirt.media.fetch import UrlPolicy
            from omnirt.server import run
            from omnirt.services.runtime import Runtime

            stack.enter_context(exporting_spans(otlp_traces_endpoint))
            server_socket = stack.enter_context(run.bind(host, port))
            runtime = Runtime(
                require_sources(deployment, sources),
                deployment,
                platform,
                policy=UrlPolicy(allow_private_media_urls, allowed_local_media_path),
                name=served_model_name,
                data_dir=data_dir,
                init_timeout_s=init_timeout,
                prespawned=prespawned,
            )
        for line in describe_plan(runtime.engine.memory_plan):
            logger.info(line.capitalize()[0] + line[1:])
        url_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        if ":" in url_host:
            url_host = f"[{url_host}]"
        url = f"http://{url_host}:{server_socket.getsockname()[1]}"
        logger.info("Starting at %s", url)
        example = _example_command(url, runtime.engine.info.tasks, runtime.voices.has_default(), bool(api_key))
        ready_message = f"Ready at {url}  Try: {example}"
        # A loopback server without a key relies on being local, so it checks Host headers against DNS rebinding.
        local = not api_key and ipaddress.ip_address(server_socket.getsockname()[0]).is_loopback
        allowed_hosts = (*hosts, host.lower()) if hosts or local else None
        options = ServerOptions(api_key, audio_stream_form, speech_format, origins, drain_timeout, allowed_hosts)
        uvloop.run(run.serve(runtime, options, server_socket, lambda: logger.info(ready_message)))


def _parse_origin(value: str) -> str:
    origin = value if value == "*" else normal_origin(value)
    if origin:
        return origin
    cause = f"{value!r} is no origin; give a scheme, a host and no path, such as https://app.example:8443"
    raise BadParameter(cause, param_hint="--allowed-origin")


def _parse_host(value: str) -> str:
    name = value if value == "*" else host_name(value) or host_name(f"[{value}]")
    if name:
        return name
    raise BadParameter(f"{value!r} is no host name; give one such as ai.example", param_hint="--allowed-host")


@contextmanager
def _log_failure(log_format: logs.Format) -> Iterator[None]:
    """With JSON logs, report a fatal error as a log record too."""
    try:
        yield
    except OmnirtError as error:
        if log_format == "text":
            raise
        logger.error(str(error))
        raise Exit(1) from None


def _example_command(url: str, tasks: Collection[str], has_voice: bool, has_key: bool) -> str:
    """A curl command that works on this server."""
    curl = 'curl -H "Authorization: Bearer $OMNIRT_API_KEY"' if has_key else "curl"
    if "video" in tasks:
        return f"{curl} {url}/v1/videos/sync -F 'prompt=A fox runs through snow' -o fox.mp4"
    if "image" in tasks:
        fields = '"prompt": "A fox in snow", "response_format": "file"'
        return f"{curl} {url}/v1/images/generations -d '{{{fields}}}' -o fox.png"
    if "chat" in tasks:  # Without a limit, a tiny random model would generate until its context is full.
        fields = '"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 100'
        return f"{curl} {url}/v1/chat/completions -d '{{{fields}}}'"
    if "speech" in tasks and has_voice:
        return f"""{curl} {url}/v1/audio/speech -d '{{"input": "Hello", "response_format": "wav"}}' -o hello.wav"""
    if "speech" in tasks:  # A recording is too long for an argument, so it goes through a pipe.
        fields = '"input": "Hello", "response_format": "wav", "x_vector_only_mode": true, "ref_audio": "data:;base64,'
        return f"""echo '{{{fields}'"$(base64 < speech.wav)"'"}}' | {curl} {url}/v1/audio/speech -d @- -o hello.wav"""
    return f"{curl} {url}/v1/audio/transcriptions -F file=@speech.wav"
