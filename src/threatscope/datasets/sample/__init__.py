"""A small generated sample, so that a first run needs no download. Scores on it say nothing about real scans."""
