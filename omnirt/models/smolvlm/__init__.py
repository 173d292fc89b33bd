"""SmolVLM: a vision encoder in front of the shared decoder."""
