"""What is recorded about a dataset's files: image sizes, the cached index, and fingerprints."""
