"""Emulated devices that run a platform's own code on the CPU, for `omnirt check --emulate` and tests.

Start at registration.py. tape.py emulates graph capture for both cuda.py and npu/.
"""
