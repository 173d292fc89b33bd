"""Native bfloat16 kernels for x86-64: C compiled once per instruction set, and Python that checks its operands.

Start at decoder.py and kernels.h. abi.h defines the terms panel, strip and chunk.
"""
