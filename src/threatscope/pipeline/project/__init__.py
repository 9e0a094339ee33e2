"""A project on disk: its layout, its DVC pipeline, and the commands that create and extend it."""
