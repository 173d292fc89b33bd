"""CUDA's runner."""

from omnirt.runner.graph_runner import GraphRunner


class CudaRunner(GraphRunner):
    """Every kernel reads its lengths from the device, so any trunk can be captured and a bare replay is enough."""
