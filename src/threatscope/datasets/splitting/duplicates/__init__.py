"""Finds the images that must stay in one split because of what they show: near-duplicates and frames of a video."""
