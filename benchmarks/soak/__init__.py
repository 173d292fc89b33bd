"""Mixed traffic, hang-ups and worker kills on the real cascade. Run it as `python -m benchmarks.soak`."""
