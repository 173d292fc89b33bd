"""The command line of `omnirt bench`."""

import json
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from omnirt.cli.bench.workloads import Workload
from omnirt.errors import OmnirtError


class WorkloadName(StrEnum):
    TEXT = "text"
    VOICE = "voice"
    SPEECH = "speech"
    REALTIME = "realtime"


def bench(
    url: Annotated[str, Option(help="The server's address.")] = "http://127.0.0.1:8000",
    workload: Annotated[
        WorkloadName,
        Option(
            help="text: streamed chat. voice: chat with a spoken reply. speech: text to speech. "
            "realtime: spoken turns over /v1/realtime."
        ),
    ] = WorkloadName.TEXT,
    model: Annotated[
        str | None, Option(help="The model to request.", show_default="the first that the server lists")
    ] = None,
    api_key: Annotated[str | None, Option(envvar="OMNIRT_API_KEY", help="Sent as a bearer token.")] = None,
    concurrency: Annotated[int, Option(min=1, help="Concurrent requests or realtime sessions.")] = 1,
    requests: Annotated[
        int | None,
        Option(min=1, help="Total requests or realtime turns.", show_default="twice the concurrency, at least 4"),
    ] = None,
    prompt_tokens: Annotated[
        int | None, Option(min=1, help="Length of each random prompt.", show_default="120 for text, else 32")
    ] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, help="Tokens to generate in a chat reply.", show_default="128 for text, else 64")
    ] = None,
    voice: Annotated[list[str] | None, Option(help="A voice. Repeat it to alternate.", show_default="alloy")] = None,
    audio: Annotated[
        list[Path] | None,
        Option(
            exists=True,
            dir_okay=False,
            help="A spoken question: WAV or MP3, or for realtime any file. Repeat it to alternate.",
        ),
    ] = None,
    commit: Annotated[bool, Option("--commit", help="End realtime turns with a commit, not server VAD.")] = False,
    seed: Annotated[
        int | None, Option(help="Repeat a run's prompts, which the server may have cached.", show_default="random")
    ] = None,
    timeout: Annotated[float, Option(min=0.001, help="Seconds before a request counts as failed.")] = 600.0,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Benchmark any OpenAI-compatible server: throughput, time to first token and audio, and underruns."""
    from omnirt.cli.bench.http_client import Endpoint
    from omnirt.cli.bench.runner import choose_model, measure

    if audio and workload is WorkloadName.SPEECH:
        raise typer.BadParameter("the speech workload takes no question; use --workload voice", param_hint="--audio")
    if not audio and workload is WorkloadName.REALTIME:
        raise typer.BadParameter("the realtime workload needs a spoken question", param_hint="--audio")
    if commit and workload is not WorkloadName.REALTIME:
        raise typer.BadParameter("only --workload realtime has turns to commit", param_hint="--commit")
    questions = [file.read_bytes() for file in audio or ()]
    load = Workload(workload.value, prompt_tokens, max_tokens, voice or Workload.voices, questions, commit)
    requests = requests or max(4, 2 * concurrency)
    try:
        endpoint = Endpoint(url, api_key, timeout)
        model = choose_model(endpoint, model)
        report = measure(endpoint, model, load, requests=requests, concurrency=concurrency, seed=seed)
    except OmnirtError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
    if as_json:
        typer.echo(json.dumps({"workload": workload, "model": model, "concurrency": concurrency, **asdict(report)}))
    else:
        typer.echo(f"{workload} on {model}, {concurrency} at a time\n{report}")
    if report.failures:
        raise typer.Exit(1)
