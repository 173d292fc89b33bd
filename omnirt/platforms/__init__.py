"""The built-in implementations of `omnirt.device.platform.Platform`. `discovery.py` loads one by name."""
