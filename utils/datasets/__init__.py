"""From users' label files to batches."""
