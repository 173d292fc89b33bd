"""Decides where each stage runs and how much memory it gets, before anything loads. Start with `memory.make_plan`."""
