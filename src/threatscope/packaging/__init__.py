"""Turns trained weights into a bundle that can be served. Start at `package.py`, which calls the steps in order."""
