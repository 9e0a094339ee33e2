"""Typed settings. Datasets and models are apart, so that a change to one does not rerun the other's stages."""
