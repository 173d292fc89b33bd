"""Runs any chat model that vLLM serves as a stage. Start with `spec`. The vllm package is imported only in a worker."""

from omnirt.pipelines.registry import Family

FAMILY = Family(name="vLLM", role="llm", target="omnirt.models.vllm.spec:VllmSpec", engine="vllm")
