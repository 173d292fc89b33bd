"""The reference ops on Ascend's fused kernels. Each module imports `torch_npu`."""
