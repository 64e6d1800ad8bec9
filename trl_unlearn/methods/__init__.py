"""A folder for each method, with all that is particular to it. `base.py` has the protocol."""
