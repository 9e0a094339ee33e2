"""Reads images, video and S3. `images.py` is the decoder. A file that cannot be read faithfully raises `ImageError`."""
