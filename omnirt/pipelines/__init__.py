"""The interfaces that model families implement, and the code that builds a pipeline from them.

Start with `base`. `registry` finds a checkpoint's family, and `builder` builds the pipeline for the models that a user
named. Each role that a family can have has its interface in one module: `asr`, `chat`, `tts`, `omni` and `diffusion`.
"""
