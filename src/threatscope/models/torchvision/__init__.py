"""The detectors that are built on torchvision."""
