"""Seconds of speech a second from a random Qwen3-Omni: omnirt at 8 streams, and transformers' `generate`.

The model has the real one's layers, vocabularies and experts a token. Every width is a quarter of the real one, so
thinker, talker, predictor and code2wav each do about a sixteenth of their real arithmetic, and there are 16 experts a
layer in place of 128. With less arithmetic in as many calls, the cost of a call weighs more than at the real size;
`--real-size` shows by how much. The encoders, which a written question does not run, are tiny at either size.

Arguments that are not listed here go to `omnirt serve`.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks.servers import OMNIRT_SERVE, serving
from benchmarks.table import print_table
from omnirt.cli.bench.workloads import Workload
from omnirt.models.qwen3_omni.tiny import random_weight, stored_shapes, tiny_config, write_config_files

STREAMS = 8
FRAMES_PER_TOKEN = 4  # as in real speech
QUESTION_WORDS = 8  # The random model's tokenizer spells them out, in about 50 tokens.
_RATE, _FRAME, _UNFINISHED = 24_000, 1920, 555  # samples; those of the last frame would need the next
_SHARD_BYTES = 2**32
_PARTS = {"thinker": "thinker.", "predictor": "talker.code_predictor.", "talker": "talker.", "code2wav": "code2wav."}


def scaled_config(narrower: int, experts: int, thinker_layers: int, dtype: str) -> dict[str, Any]:
    """Return the published sizes, with each width divided by `narrower`."""

    def widths(**real: int) -> dict[str, int]:
        return {name: max(1, width // narrower) for name, width in real.items()}

    def decoder(part: dict[str, Any], layers: int, heads: int, kv_heads: int, **real: int) -> None:
        part |= widths(num_attention_heads=heads, num_key_value_heads=kv_heads, **real)
        part |= {"num_hidden_layers": layers, "head_dim": 128}

    config = tiny_config() | {"dtype": dtype}
    thinker, talker = config["thinker_config"], config["talker_config"]
    decoder(thinker["text_config"], thinker_layers, 32, 4, hidden_size=2048, moe_intermediate_size=768)
    inner = {"intermediate_size": 2048, "moe_intermediate_size": 384, "shared_expert_intermediate_size": 768}
    decoder(talker["text_config"], 20, 16, 2, hidden_size=1024, **inner)
    decoder(talker["code_predictor_config"], 5, 16, 8, hidden_size=1024, intermediate_size=3072)
    for text, chosen in ((thinker["text_config"], 8), (talker["text_config"], 6)):
        text |= {"num_experts": experts, "num_experts_per_tok": chosen}
        text["rope_parameters"]["mrope_section"] = [24, 20, 20]
    width = thinker["text_config"]["hidden_size"]
    thinker["audio_config"]["output_dim"] = thinker["vision_config"]["out_hidden_size"] = width
    talker |= {"thinker_hidden_size": width, "accept_hidden_layer": thinker_layers // 2}
    heads = widths(num_attention_heads=16, num_key_value_heads=16) | {"num_hidden_layers": 8}
    config["code2wav_config"] = heads | widths(hidden_size=1024, intermediate_size=3072, decoder_dim=1536)
    return config


def write_model(folder: Path, config: dict[str, Any], device: str) -> None:
    """Write shards, so that the real size need not fit in memory. A folder that already holds this model is kept."""
    shapes, index = stored_shapes(config), folder / "model.safetensors.index.json"
    counts: Counter[str] = Counter()
    for name, shape in shapes.items():
        counts[next(part for part, prefix in _PARTS.items() if name.startswith(prefix))] += shape.numel()
    print(", ".join(f"{part} {counts[part] / 1e6:.0f} M" for part in _PARTS), "parameters", file=sys.stderr)
    if index.exists() and json.loads((folder / "config.json").read_text()) == config:
        return
    if any(folder.glob("*")):
        raise SystemExit(f"{folder} holds something else; give an empty --folder")
    write_config_files(folder, config)
    generator, dtype = torch.Generator(device).manual_seed(0), getattr(torch, config["dtype"])
    files, written = {}, 0
    for name, shape in shapes.items():
        files[name] = f"model-{written // _SHARD_BYTES}.safetensors"
        written += shape.numel() * dtype.itemsize
    for file in dict.fromkeys(files.values()):
        tensors = {
            name: random_weight(name, shapes[name], generator).to(dtype).cpu() for name in files if files[name] == file
        }
        save_file(tensors, folder / file, {"format": "pt"})
    index.write_text(json.dumps({"metadata": {"total_size": written}, "weight_map": files}))


def check_length(seconds: float, answers: int, frames: int) -> None:
    # transformers loses the unfinished samples again every 300 frames.
    if abs(seconds * _RATE / answers - (frames * _FRAME - _UNFINISHED)) > _UNFINISHED * (frames // 300) + 1:
        raise SystemExit(f"{answers} answers of {frames} frames were asked for, and {seconds:.2f} s came")


def omnirt_rates(folder: Path, args: argparse.Namespace, workload: Workload, serve_args: list[str]) -> list[float]:
    talker = {"1": {"default_sampling_params": {"max_tokens": args.frames, "ignore_eos": True}}}
    command = [*OMNIRT_SERVE, str(folder), "--device", args.device, "--dtype", args.dtype]
    with serving([*command, "--stage-overrides", json.dumps(talker), *serve_args]) as server:
        reports = [server.load(workload, requests=STREAMS, concurrency=STREAMS) for _ in range(1 + args.repeats)][1:]
    for report in reports:
        check_length(report.audio_s, STREAMS, args.frames)
    print(reports[-1], file=sys.stderr)
    return [report.audio_s_per_s for report in reports]


def transformers_rates(folder: Path, args: argparse.Namespace, workload: Workload) -> dict[str, list[float]]:
    from transformers import AutoTokenizer, Qwen3OmniMoeForConditionalGeneration

    model = Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder, dtype=args.dtype).to(args.device)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]

    def rate(batch: int, seed: int, tokens: int, frames: int) -> float:
        chats = [json.loads(body)["messages"] for body in workload.bodies("", batch, seed)]
        # Its talker never gets the thinker's last token, and its own last one gives no frame.
        counts = {"thinker": tokens + 1, "talker": frames + 1}
        lengths = {f"{part}_{bound}_new_tokens": n for part, n in counts.items() for bound in ("min", "max")}
        began = time.perf_counter()
        prompts = tokenizer.apply_chat_template(
            chats, chat_template=template, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        _, waveforms = model.generate(**prompts.to(args.device), thinker_do_sample=False, **lengths)
        seconds = sum(waveform.cpu().numel() for waveform in waveforms) / _RATE
        took = time.perf_counter() - began
        check_length(seconds, batch, frames)
        return seconds / took

    rates = {}
    for name, batch in {"one at a time": 1, f"a batch of {STREAMS}": STREAMS}.items():
        rate(batch, args.repeats, 2, 4)  # warms this batch size
        rates[name] = [rate(batch, seed, args.max_tokens, args.frames) for seed in range(args.repeats)]
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", default="bfloat16", help="for both")
    parser.add_argument("--only", choices=["omnirt", "transformers"])
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--narrower", type=int, choices=[2, 4, 8, 16], default=4, help="divides each width")
    size.add_argument("--real-size", action="store_true", help="1.2 GiB for each layer of the thinker, and 8 GiB more")
    parser.add_argument("--thinker-layers", type=int, choices=range(6, 49), default=48, metavar="6..48")
    parser.add_argument("--folder", type=Path, help="keeps the model for another run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=32, help=f"each is spoken in {FRAMES_PER_TOKEN} frames")
    args, serve_args = parser.parse_known_args()
    args.frames = FRAMES_PER_TOKEN * args.max_tokens

    narrower, experts = (1, 128) if args.real_size else (args.narrower, 16)
    workload = Workload("voice", QUESTION_WORDS, args.max_tokens, ["ethan"])
    rates: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory(prefix="omnirt-benchmark-") as scratch:
        folder = args.folder or Path(scratch)
        write_model(folder, scaled_config(narrower, experts, args.thinker_layers, args.dtype), args.device)
        if args.only != "transformers":
            rates["omnirt"] = omnirt_rates(folder, args, workload, serve_args)
        if args.only != "omnirt":
            rates |= transformers_rates(folder, args, workload)
    for name, each in rates.items():
        print(f"{name}: {', '.join(f'{rate:.2f}' for rate in each)} s of speech a second", file=sys.stderr)

    ours = rates.pop("omnirt", None)
    theirs = {f"Speech, s/s; transformers takes {name}": median(each) for name, each in rates.items()}
    sides = {"omnirt": dict.fromkeys(theirs or ["Speech, s/s"], median(ours))} if ours else {}
    print_table(sides | ({"transformers": theirs} if theirs else {}))


if __name__ == "__main__":
    main()
