"""What every route shares: connections, access, deadlines, bodies and responses. Start at `context.py`."""
