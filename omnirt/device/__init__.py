"""The interface that a device implements. Start at `platform.py`; the implementations are in `omnirt.platforms`."""
