"""A chat model's perplexity with its own weights and with int8 ones, by the code that serves it."""

import argparse
import math
from pydoc_data.topics import topics

import torch

from benchmarks.libraries import LLM
from omnirt.core.scheduler import SchedulerConfig
from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.stage import Append, TokenInputs
from omnirt.testing.driver import StageDriver

WINDOW, WINDOWS = 512, 24


def perplexities(model: str = LLM, windows: int = WINDOWS) -> dict[str, float]:
    """Over the start of Python's own language reference, which every installation has."""
    platform, (spec,) = load_platform("cpu"), build_pipeline(ModelSources(model)).stages
    ids = spec.checkpoint.tokenizer("\n".join(topics.values()), verbose=False)["input_ids"][: windows * WINDOW]
    found = {}
    for name, each in (("bfloat16", spec), ("int8", spec.quantized())):
        scheduler_config = SchedulerConfig(
            1, WINDOW, 2 * WINDOW, 2 * WINDOW // platform.block_size, prefix_caching=False
        )
        stage, losses = StageDriver(each.load(platform, torch.bfloat16), platform, scheduler_config, torch.bfloat16), []
        for index, window in enumerate(torch.tensor(ids).split(WINDOW)):
            stage.submit(str(index), Append(TokenInputs(window.tolist())), hidden_from=0, max_tokens=1)
            stage.drain()
            stage.runner.abort(str(index))
            logits = stage.model.logits(stage.hidden(str(index))[:-1])
            losses.append(torch.nn.functional.cross_entropy(logits, window[1:], reduction="none"))
        found[name] = math.exp(torch.cat(losses).mean())
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=LLM)
    parser.add_argument("--windows", type=int, default=WINDOWS, help=f"of {WINDOW} tokens")
    print(perplexities(**vars(parser.parse_args())))
