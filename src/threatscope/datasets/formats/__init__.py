"""Reads label formats, one module a format. `readers.py` lists them, and `labels.py` has what they all produce."""
