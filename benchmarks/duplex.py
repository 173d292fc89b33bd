"""An hour's call with a tiny MiniCPM-o, past both of its contexts: memory and CPU time as it goes.

The caller sends a second of tones for each unit, as fast as the server reads, and a frame with every tenth. The model
is greedy, and speaks or listens as it likes; so each stretch also says how much was spoken in it.

Arguments that are not listed here go to `omnirt serve`.
"""

import argparse
import base64
import io
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from websockets.sync.client import ClientConnection, connect

from benchmarks.servers import OMNIRT_SERVE, serving
from benchmarks.table import print_table
from omnirt.models.minicpm_o.tiny import write_minicpm_o

# The talker's context is short, so that turns outlast it. With more codes that stop it, it ends them about in time.
DEPLOYMENT = {
    "stages": [{"stage_id": 1, "max_model_len": 256, "default_sampling_params": {"stop_token_ids": list(range(200))}}],
}
_RATE, _SPOKEN_RATE = 16_000, 24_000
_GROUP = 10  # units between two frames, and two waits for the server


def unit(number: int) -> str:
    random, time = np.random.default_rng(number), np.arange(_RATE) / _RATE
    tone = 0.3 * random.random() * np.sin(2 * np.pi * random.uniform(100, 3000) * time)
    pcm = (32767 * (tone + 0.02 * random.standard_normal(_RATE))).astype("<i2")
    event: dict[str, object] = {"type": "input_audio_buffer.append", "audio": base64.b64encode(pcm.tobytes()).decode()}
    if number % _GROUP == 0:
        Image.fromarray(random.integers(0, 256, (48, 64, 3), np.uint8)).save(frame := io.BytesIO(), "PNG")
        event["video_frames"] = [base64.b64encode(frame.getvalue()).decode()]
    return json.dumps(event)


def catch_up(socket: ClientConnection, seen: Counter[str]) -> None:
    """The answer to a heartbeat comes once all but the last few units have been heard."""
    socket.send(json.dumps({"type": "session.heartbeat"}))
    while (event := json.loads(socket.recv()))["type"] != "session.heartbeat_ack":
        if event["type"] == "error":
            raise SystemExit(f"the call failed: {event['error']['message']}")
        seen[event["type"]] += 1
        if event["type"] == "response.output_audio.delta":
            seen["samples"] += len(base64.b64decode(event["delta"])) // 2


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--units", type=int, default=3600)
    parser.add_argument("--stretch", type=int, default=600, help="units in each column of the table")
    options, serve_arguments = parser.parse_known_args()
    columns: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        (deploy := Path(folder, "deploy.yaml")).write_text(json.dumps(DEPLOYMENT))
        model = write_minicpm_o(Path(folder, "model"))
        command = [*OMNIRT_SERVE, str(model), "--deploy-config", str(deploy)]
        with serving([*command, "--data-dir", folder, *serve_arguments]) as server:
            front = psutil.Process(server.pid)
            worker = next(each for each in front.children(recursive=True) if "omnirt.worker" in each.cmdline())
            processes, url = {"front end": front, "worker": worker}, server.endpoint.url.replace("http", "ws", 1)
            with connect(f"{url}/v1/realtime?duplex=1", proxy=None, ping_interval=None, max_queue=None) as socket:
                socket.send(json.dumps({"type": "session.update", "session": {"temperature": 0, "seed": 1}}))
                for first in range(0, options.units, options.stretch):
                    units, seen = range(first, min(first + options.stretch, options.units)), Counter[str]()
                    before = {name: cpu_seconds(process) for name, process in processes.items()}
                    for number in units:
                        socket.send(unit(number))
                        if (number + 1) % _GROUP == 0:
                            catch_up(socket, seen)
                    column = columns[f"to unit {units.stop}"] = {"responses": seen["response.done"]}
                    column["seconds spoken"] = seen["samples"] // _SPOKEN_RATE
                    for name, process in processes.items():
                        column[f"{name}, CPU ms a unit"] = 1000 * (cpu_seconds(process) - before[name]) / len(units)
                        column[f"{name}, MiB resident"] = process.memory_info().rss / 2**20
                    print(units.stop, column, file=sys.stderr)
    print_table(columns)


if __name__ == "__main__":
    main()
