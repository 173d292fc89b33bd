"""diffusers' modular blocks, run so that a request can be left between any two noise levels."""

from typing import Any

import torch
from diffusers.modular_pipelines import LoopSequentialPipelineBlocks, PipelineState

from omnirt.protocol.stage import Progress
from omnirt.runner.denoising import StepIterator


def first_state(blocks: Any, **inputs: Any) -> Any:
    """The `PipelineState` that a pipeline's own call would begin `blocks` with."""
    state = PipelineState()
    for wanted in blocks.inputs:
        if wanted.name in inputs:
            state.set(wanted.name, inputs.pop(wanted.name), wanted.kwargs_type)
        elif wanted.name is not None and wanted.name not in state.values and wanted.default is not None:
            state.set(wanted.name, wanted.default, wanted.kwargs_type)
    if inputs:
        raise TypeError(f"{type(blocks).__name__} takes no {', '.join(inputs)}")
    return state


def run_block(block: Any, components: Any, state: Any) -> StepIterator:
    """Update `state`, yielding nothing after a plain block and `Progress` after each of a loop's `timesteps`."""
    if isinstance(block, LoopSequentialPipelineBlocks):
        own = block.get_block_state(state)
        for done, timestep in enumerate(own.timesteps):
            with torch.no_grad():  # Not across a yield, where it would hold for whoever runs next.
                components, own = block.loop_step(components, own, i=done, t=timestep)
            yield [Progress(done + 1, len(own.timesteps))]
        block.set_block_state(state, own)
    else:
        with torch.no_grad():
            block(components, state)
        yield []
