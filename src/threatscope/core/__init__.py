"""What every other package shares: boxes, detections, preprocessing, thresholds, the decision rule and errors."""
