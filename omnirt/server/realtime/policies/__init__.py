"""Turn policies, which decide when the model responds. `base.py` has the interface."""
