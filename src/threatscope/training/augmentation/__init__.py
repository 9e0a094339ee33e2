"""Augmentation: how labelled images become training images. `pipeline.py` is the way in."""
