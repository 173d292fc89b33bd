"""Translates the spellings of other servers into omnirt's. It works on plain data, and imports nothing above it."""
