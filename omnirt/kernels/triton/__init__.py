"""The reference's ops as Triton kernels, for CUDA.

Each may be captured in a graph: none waits for the device, and its launches follow from shapes and host bounds alone.
Sizes that change from step to step are not specialised, so a model's kernels are compiled in its first few steps.
"""
