"""One stage of a pipeline: its messages, scheduler, KV blocks, sampler and the platform-neutral runner."""
