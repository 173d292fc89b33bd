"""Native bfloat16 kernels for x86-64: C compiled once per instruction set, and the Python that checks its operands."""
