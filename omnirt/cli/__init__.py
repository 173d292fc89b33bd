"""The `omnirt` command. `main.py` is the entry point, and each subcommand has a module or folder of its name."""
