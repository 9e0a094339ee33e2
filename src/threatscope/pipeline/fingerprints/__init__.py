"""Stage fingerprints, which make DVC rerun a stage when its code or its libraries could change its result."""
