"""What `package` fits to validation data and stores in a bundle."""
