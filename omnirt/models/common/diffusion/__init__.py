"""What image and video models share: loading diffusers and transformers modules, and running them in parallel.

Start with `component` (loading) and `denoiser` (running a DiT). diffusers is slow to import, so it is imported inside
functions and only a worker pays for it at start-up.
"""
