"""Stage 0, the multimodal chat model. Start at spec.py, which builds its prompt and loads model.py."""
