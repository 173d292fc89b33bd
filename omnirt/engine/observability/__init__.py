"""Request logs, Prometheus metrics and OpenTelemetry spans. Start with `trace.py`, whose record feeds all three."""
