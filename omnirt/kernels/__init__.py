"""Tensor ops. Start at reference.py, which defines each one; cpu/, triton/ and ascend/ run them faster."""
