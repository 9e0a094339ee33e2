"""Users' own code: found and hashed without running it (`sources`), and imported by one loader (`loading`)."""
