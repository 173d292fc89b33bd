"""`omnirt check`."""
