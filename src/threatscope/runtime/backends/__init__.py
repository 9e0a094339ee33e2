"""The libraries that run a network. To add one, write a module with a `Backend`, and give it a line in `known.py`."""
