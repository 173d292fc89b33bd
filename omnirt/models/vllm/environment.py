"""The variables that keep vLLM private, quiet and a good neighbour."""

import os
import socket


def vllm_environment() -> dict[str, str]:
    loopback = socket.if_indextoname(1)
    fixed = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOOPBACK_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # The worker has threads, and a pipe that no child may hold.
    }
    defaults = {
        "VLLM_LOGGING_LEVEL": "ERROR",
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",
        # Ranks warn of deprecations in every step, and Python's tracker of each semaphore that it tidies away.
        "PYTHONWARNINGS": "ignore::FutureWarning,ignore:resource_tracker",
        # `AsyncLLM` has its engine process either way. Without this the CPU build puts the model in yet another, and
        # the two spin while they wait for each other.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    return {name: value for name, value in defaults.items() if name not in os.environ} | fixed
