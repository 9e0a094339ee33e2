"""The model protocol, and the networks that follow it."""
