"""The project on disk, its DVC pipeline and stages, promotion, and studies."""
