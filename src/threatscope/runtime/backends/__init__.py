"""The libraries that run a network: one module for each."""
