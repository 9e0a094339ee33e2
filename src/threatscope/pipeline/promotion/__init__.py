"""Gathers the evidence on a project's model, by running it and asking DVC, and hands it down to `release`."""
