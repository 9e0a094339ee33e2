"""Running a project for a team: Prefect walks the pipeline, workers train, and S3 carries the data between."""
