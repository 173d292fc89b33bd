"""Any chat model that vLLM serves, as a stage. Only `client` imports vllm, and only in a worker."""
