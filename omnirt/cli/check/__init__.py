"""`omnirt check`: tests a platform. `command.py` is the entry point, and `suite.py` holds the checks."""
