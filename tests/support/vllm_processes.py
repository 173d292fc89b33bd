def engine_of(parent):
    """Return vLLM's engine process among the descendants of `parent`."""
    return next(child for child in parent.children(recursive=True) if child.name().startswith("VLLM::Engine"))
