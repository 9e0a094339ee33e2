"""Layers, losses and the networks built from them. No files and no training engine."""
