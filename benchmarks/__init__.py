"""Each benchmark starts as `python -m benchmarks.NAME`, and `python -m benchmarks` runs the table of targets."""
