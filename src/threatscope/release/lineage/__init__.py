"""Lineage: the commit, the training data and the parent model that a version came from."""
