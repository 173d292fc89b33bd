"""How soon a lost worker shows and is replaced, and how long workers outlive a server that is killed."""

import json
import statistics
import time
from collections.abc import Callable

import httpx
import psutil

from benchmarks.libraries import ASR, LLM, TTS
from benchmarks.servers import OMNIRT_SERVE, Server, serving
from benchmarks.table import print_table

STALL_S = 5
ENDLESS = {"messages": [{"role": "user", "content": "Hello"}], "stream": True, "ignore_eos": True}


def seconds_until(condition: Callable[[], bool]) -> float:
    began = time.perf_counter()
    while not condition():
        time.sleep(0.01)
    return time.perf_counter() - began


def worker_of(server: Server) -> psutil.Process:
    return next(child for child in psutil.Process(server.pid).children() if "omnirt.worker" in child.cmdline())


def gone(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def lose(server: Server, client: httpx.Client, harm: Callable[[psutil.Process], None]) -> tuple[float, float]:
    """From the harm to the stream's error, and from that to health."""
    with client.stream("POST", "/v1/chat/completions", json=ENDLESS) as response:
        lines = response.iter_lines()
        next(lines)
        harm(worker_of(server))
        began = time.perf_counter()
        last = [line for line in lines if line][-1]
        failed_s = time.perf_counter() - began
    if "stage 1 (llm)" not in last:
        raise SystemExit(f"the stream did not fail with its stage's name, so there is no figure: {last}")
    return failed_s, seconds_until(lambda: client.get("/health").is_success)


def main() -> None:
    stall = json.dumps({stage: {"stall_timeout_s": STALL_S} for stage in "012"})
    with (
        serving([*OMNIRT_SERVE, "--asr", ASR, "--llm", LLM, "--tts", TTS, "--stage-overrides", stall]) as server,
        httpx.Client(base_url=server.endpoint.url, timeout=60, trust_env=False) as client,
    ):
        kills = [lose(server, client, psutil.Process.kill) for _ in range(3)]
        stalled_s, _ = lose(server, client, psutil.Process.suspend)
        children = psutil.Process(server.pid).children(recursive=True)
        worker_of(server).suspend()
        psutil.Process(server.pid).kill()
        figures = {
            "A kill to the stream's error, worst of 3, s": max(failed_s for failed_s, _ in kills),
            "That error to healthy again, median, s": statistics.median(back_s for _, back_s in kills),
            "A frozen worker's stall deadline to the error, s": stalled_s - STALL_S,
            "The server's SIGKILL to its last child's end, s": seconds_until(lambda: all(map(gone, children))),
        }
    print_table({"omnirt": figures})


if __name__ == "__main__":
    main()
