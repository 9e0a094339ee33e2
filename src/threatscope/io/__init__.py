"""Reads images and video. What cannot be read faithfully raises `ImageError`."""
