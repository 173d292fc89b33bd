"""Times a mid-sized random MiniMax-H3 on the CPU: one rank against plain diffusers, and two ranks against one.

python -m benchmarks.diffusion [--dtype bfloat16] [--rounds 5] [--toy]

Each rank is a process with one thread, pinned to a core. The sides take turns in every round, and a figure is the
median over the rounds after the first. The aims are at most 1.03 against diffusers, and at least 1.6 for two ranks.
"""

import argparse
import os
import time
from collections import defaultdict
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import diffusers
import psutil
import torch
import transformers
from diffusers.modular_pipelines.minimax_h3.decoders import MiniMaxH3VideoDecodeStep
from diffusers.modular_pipelines.minimax_h3.modular_blocks_minimax_h3 import MiniMaxH3CoreDenoiseStep
from safetensors.torch import load_file

from benchmarks.table import print_table
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.diffusion.modules import get_fp32_modules
from omnirt.models.common.diffusion.tiny import build_component
from omnirt.models.minimax_h3.inputs import H3Inputs
from omnirt.models.minimax_h3.pipeline import H3Latents
from omnirt.models.minimax_h3.spec import MiniMaxH3Spec
from omnirt.models.minimax_h3.text_encoder import LAYERS
from omnirt.models.minimax_h3.tiny import CLASSES, tiny_configs, write_minimax_h3
from omnirt.parallel.group import init_distributed
from omnirt.parallel.mesh import Mesh, ParallelConfig, make_mesh
from omnirt.pipelines.diffusion import DiffusionConfig, LoadContext
from omnirt.platforms.cpu.platform import CpuPlatform

SEED = 7
DIT = {"hidden_size": 512, "num_attention_heads": 8, "attention_head_dim": 64, "ffn_dim": 1408, "num_layers": 6}
VAE = {"decoder_num_layers": 2, "decoder_num_attention_heads": 8, "decoder_attention_head_dim": 64}
PARALLEL_CONFIGS = {
    "Ulysses": ParallelConfig(ulysses=2, vae=2),
    "ring": ParallelConfig(ring=2),
    "tensor parallel": ParallelConfig(tensor=2),
}
DENOISING, DECODING = "denoising", "VAE decode"
DIFFUSERS, ONE, TWO = "diffusers", "one rank", "two ranks"


class Diffusers:
    """diffusers' own blocks, on modules that omnirt has not touched."""

    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
        self._text_encoder = transformers.Qwen3VLModel.from_pretrained(folder / "text_encoder", dtype=dtype)
        components = {name: self._module(folder, name, dtype) for name in ("transformer", "vae", "audio_vae")}
        for name in ("scheduler", "audio_scheduler"):
            components[name] = diffusers.MiniMaxH3Scheduler.from_pretrained(folder / name)

        class Pipeline(diffusers.MiniMaxH3ModularPipeline):
            min_duration = 0.5

        self._denoise, self._decode = Pipeline(MiniMaxH3CoreDenoiseStep()), Pipeline(MiniMaxH3VideoDecodeStep())
        for pipeline in (self._denoise, self._decode):
            vars(pipeline).update(components)
            pipeline.set_progress_bar_config(disable=True)

    def denoise(self, inputs: H3Inputs) -> H3Latents:
        tokens = self._tokenizer(inputs.prompt, add_special_tokens=False, return_tensors="pt").input_ids
        state = self._denoise(
            prompt_embeds=self._text_encoder(tokens, output_hidden_states=True, use_cache=False).hidden_states[LAYERS],
            text_token_tags=torch.full_like(tokens[0], self._denoise.text_tag),
            width=inputs.width,
            height=inputs.height,
            num_frames=inputs.frames,
            num_inference_steps=inputs.steps + 1,
            generator=torch.Generator().manual_seed(SEED),
        )
        return H3Latents(state.latents, state.audio_latents)

    def decode(self, inputs: H3Inputs, latents: H3Latents) -> torch.Tensor:
        video = self._decode(latents=latents.video, output_type="pt").videos[0]
        return video.mul_(255).round_().byte().permute(0, 2, 3, 1).contiguous()

    @staticmethod
    def _module(folder: Path, name: str, dtype: torch.dtype) -> torch.nn.Module:
        """Load a module as `from_pretrained` would; that needs accelerate for these classes."""
        module = build_component(".".join(CLASSES[name]), Checkpoint(str(folder)).json(f"{name}/config.json"))
        fp32_modules, stored = (
            get_fp32_modules(module, dtype),
            load_file(folder / name / "diffusion_pytorch_model.safetensors"),
        )
        types = {key: dtype if fp32_modules.isdisjoint(key.split(".")) else torch.float32 for key in stored}
        module.load_state_dict({key: stored[key].to(types[key], copy=True) for key in stored}, assign=True)
        return module.eval()


class Omnirt:
    def __init__(self, folder: Path, dtype: torch.dtype, parallel_config: ParallelConfig, mesh: Mesh) -> None:
        spec = MiniMaxH3Spec(Checkpoint(str(folder))).configured(DiffusionConfig(parallel_config, task="t2va"))
        self._pipeline: Any = spec.load_pipeline(LoadContext(CpuPlatform(), dtype, spec.diffusion_config, mesh))

    def denoise(self, inputs: H3Inputs) -> H3Latents:
        return _run_to_end(self._pipeline.denoise(inputs, SEED))

    def decode(self, inputs: H3Inputs, latents: H3Latents) -> torch.Tensor | None:
        clips = [item.data for items in self._pipeline.decode(inputs, latents) for item in items]
        return torch.cat(clips) if clips else None


def _run_to_end(steps: Generator[Any, None, H3Latents]) -> H3Latents:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


def _cores() -> list[int]:
    """Pick two CPUs, on different physical cores if possible."""
    first, *others = psutil.Process().cpu_affinity()

    def siblings(core: int) -> str:
        path = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        return path.read_text() if path.exists() else str(core)

    if not others:
        raise SystemExit("error: two ranks need two cores")
    if not (separate := [core for core in others if siblings(core) != siblings(first)]):
        print("The two cores are threads of one, which keeps two ranks from being twice as fast.\n")
    return [first, (separate or others)[0]]


@torch.inference_mode()
def run_rank(rank: int, cores: list[int], folder: Path, inputs: H3Inputs, options: argparse.Namespace) -> None:
    os.sched_setaffinity(0, {cores[rank]})
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    dtype, new_group = getattr(torch, options.dtype), init_distributed(str(folder / "store"), rank, 2, CpuPlatform())
    meshes = {name: make_mesh(parallel_config, [0, 1], new_group) for name, parallel_config in PARALLEL_CONFIGS.items()}
    parallel = {name: Omnirt(folder, dtype, PARALLEL_CONFIGS[name], mesh) for name, mesh in meshes.items()}
    single = {} if rank else {DIFFUSERS: Diffusers(folder, dtype), ONE: Omnirt(folder, dtype, ParallelConfig(), Mesh())}
    latents = parallel["Ulysses"].denoise(inputs)
    work: dict[tuple[str, str], Callable[[], Any]] = {}
    for task in (DENOISING, DECODING):
        for side in (DIFFUSERS, ONE, *(PARALLEL_CONFIGS if task == DENOISING else ["Ulysses"])):
            if not (runner := (single | parallel).get(side)):
                work[task, side] = lambda: None  # The second rank sleeps meanwhile.
            elif task == DENOISING:
                work[task, side] = partial(runner.denoise, inputs)
            else:
                work[task, side] = partial(runner.decode, inputs, latents)
    seconds, results = defaultdict(list), {}
    for round_index in range(options.rounds + 1):
        for key in list(work)[:: -1 if round_index % 2 else 1]:
            torch.distributed.barrier()
            start = time.perf_counter()
            results[key] = work[key]()
            torch.distributed.barrier()
            seconds[key].append(time.perf_counter() - start)
    if not rank:
        report({key: median(times[1:]) for key, times in seconds.items()}, results)


def report(seconds: dict[tuple[str, str], float], results: dict[tuple[str, str], Any]) -> None:
    print_table({side: {task: seconds[task, side] for task in (DENOISING, DECODING)} for side in (ONE, DIFFUSERS)})
    print()
    rows = {
        f"{task}, {side}" if task == DENOISING else task: (task, side)
        for task, side in seconds
        if side in PARALLEL_CONFIGS
    }
    one = {row: seconds[task, ONE] for row, (task, _) in rows.items()}
    print_table({ONE: one, TWO: {row: seconds[key] for row, key in rows.items()}})
    latents = max(
        (results[DENOISING, side].video - results[DENOISING, DIFFUSERS].video).abs().max()
        for side in (ONE, *PARALLEL_CONFIGS)
    )
    pixels = max(
        (results[DECODING, side].int() - results[DECODING, DIFFUSERS]).abs().max() for side in (ONE, "Ulysses")
    )
    print(f"\nThe largest difference from diffusers: {latents:.1e} in latents, {pixels} of 255 in pixels.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--toy", action="store_true", help="the tiny model, to see that it runs")
    options, configs, cores = parser.parse_args(), tiny_configs(), _cores()
    del configs["transformer_ref"]
    inputs = H3Inputs("t2va", "a robot dancing in the rain", 288, 32, 22, steps=2, with_audio=False)
    if not options.toy:
        configs["transformer"] |= DIT
        configs["vae"] |= VAE
        inputs = H3Inputs(
            "t2va", inputs.prompt, 448, 256, 56, steps=2, with_audio=False
        )  # 2,117 tokens; 3 clips of 2 tiles
    print(f"{inputs.width}x{inputs.height}, {inputs.frames} frames, {inputs.steps} steps; {options.dtype}; seconds\n")
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with TemporaryDirectory() as name:
        folder = write_minimax_h3(Path(name), configs=configs)
        torch.multiprocessing.spawn(run_rank, (cores, folder, inputs, options), nprocs=2)


if __name__ == "__main__":
    main()
