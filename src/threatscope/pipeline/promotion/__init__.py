"""Promotes a project's model: scores it, asks DVC about its data, and passes the results to `release`."""
