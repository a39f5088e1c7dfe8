"""The architectures of `detection`, one a file. `base.py` has their interface."""
