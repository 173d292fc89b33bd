"""The deploy schema, its one loader and the bundled deployments."""
