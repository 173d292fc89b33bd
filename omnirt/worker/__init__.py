"""The worker process: loads its stages, runs the step loop and talks to the engine."""
