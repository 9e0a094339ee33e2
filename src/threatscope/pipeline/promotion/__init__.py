"""Gathers the evidence on a project's model, has the gate judge it, and records the outcome."""
