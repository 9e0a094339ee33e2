"""The family of networks that Ultralytics builds: the YOLOs, the papers' edits of them, and RT-DETR."""
