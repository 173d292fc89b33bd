"""`omnirt serve`."""

import sys
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

from typer import Option

from omnirt import logs
from omnirt.cli.flags import DeploymentFlags, with_deployment_flags
from omnirt.cli.plan import describe
from omnirt.config.schema import INIT_TIMEOUT_S
from omnirt.server.options import ServerOptions, SpeechFormat, StreamForm


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@with_deployment_flags
def serve(
    flags: DeploymentFlags,
    host: Annotated[str, Option(help="0.0.0.0 opens the server to other machines.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="OMNIRT_API_KEY", help="Required of callers of /v1.")] = None,
    served_model_name: Annotated[str | None, Option(help="The name in /v1/models and in replies.")] = None,
    allowed_local_media_path: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="Allow file: URLs under this folder.")
    ] = None,
    allow_private_media_urls: Annotated[
        bool, Option("--allow-private-media-urls", help="Allow media URLs on loopback and private networks.")
    ] = False,
    allowed_origin: Annotated[
        list[str] | None, Option(help="Let pages of this origin open WebSockets; * for any. May be repeated.")
    ] = None,
    audio_stream_form: Annotated[
        StreamForm, Option(help="Where streamed chat audio goes. auto: openai if the request has audio.voice.")
    ] = ServerOptions.audio_stream_form,
    speech_format: Annotated[
        SpeechFormat, Option(help="Of /v1/audio/speech, when a request names none.")
    ] = ServerOptions.speech_format,
    init_timeout: Annotated[float, Option(min=0.1, help="Seconds for loading, downloads aside.")] = INIT_TIMEOUT_S,
    omni: Annotated[bool, Option("--omni", hidden=True)] = False,  # Always so; vLLM-Omni's commands carry both.
    log_stats: Annotated[bool, Option("--log-stats", hidden=True)] = False,
) -> None:
    """Serve a model, or a cascade of --asr, --llm and --tts, through the OpenAI API."""
    _say("Starting omnirt")
    import uvloop

    from omnirt.engine.core import Engine
    from omnirt.engine.setup import sources_required
    from omnirt.media.fetch import UrlPolicy
    from omnirt.platforms.discovery import load_platform
    from omnirt.server import run

    logs.configure("")
    platform = load_platform(flags.device)
    deployment, sources = flags.resolve(platform.name, starter=True)
    for line in deployment.unhonoured:
        _say(f"Not honoured: {line}")
    with run.bind(host, port) as listener:
        engine = Engine(
            sources_required(deployment, sources),
            deployment,
            platform,
            policy=UrlPolicy(allow_private_media_urls, allowed_local_media_path),
            name=served_model_name,
            init_timeout_s=init_timeout,
            progress=_say,
        )
        for line in describe(engine.plan):
            _say(line.capitalize()[0] + line[1:])
        engine.download()
        shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        url = f"http://{f'[{shown}]' if ':' in shown else shown}:{listener.getsockname()[1]}"
        last_line = f"Ready at {url}  Try: {_example(url, engine.pipeline.tasks, bool(api_key))}"
        options = ServerOptions(api_key, audio_stream_form, speech_format, tuple(allowed_origin or ()))
        uvloop.run(run.serve(engine, options, listener, lambda: _say(last_line)))


def _example(url: str, tasks: Collection[str], keyed: bool) -> str:
    curl = 'curl -H "Authorization: Bearer $OMNIRT_API_KEY"' if keyed else "curl"
    if "chat" in tasks:
        return f"""{curl} {url}/v1/chat/completions -d '{{"messages": [{{"role": "user", "content": "Hello"}}]}}'"""
    if "speech" in tasks:
        return f"""{curl} {url}/v1/audio/speech -d '{{"input": "Hello", "response_format": "wav"}}' -o hello.wav"""
    return f"{curl} {url}/v1/audio/transcriptions -F file=@speech.wav"
