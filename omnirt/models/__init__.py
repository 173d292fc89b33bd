"""One folder for each model family, and `common` for the code that families share.

To add a family, add a folder whose `__init__.py` sets `FAMILY` to a `Family` and imports nothing heavy. No other file
needs to name it. docs/guides/adding-a-model.md builds a small one.
"""
