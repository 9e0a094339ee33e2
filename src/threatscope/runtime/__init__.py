"""Runs a bundle on images. Start at `detector.py`, which takes an image through these steps:

1. `inputs.py` decodes it and scales it, and `image_checks.py` asks whether the model can judge it.
2. `tiling.py` cuts it into the network's inputs, and one of `backends/` runs the network.
3. `postprocessing.py` applies NMS and merges the tiles, and `results.py` applies the thresholds.
"""
