"""The CPU's runner."""

from omnirt.runner.model_runner import ModelRunner


class CpuRunner(ModelRunner):
    """The kernels read the base runner's metadata as it is, and a fused step leaves nothing for a graph to save."""
