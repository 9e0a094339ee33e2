"""Bundles, and running them: preprocessing, the runtime, decisions and explanations."""
