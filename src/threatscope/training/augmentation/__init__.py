"""Augmentation: how labelled images become training images."""
