"""From samples to training batches: sampling, augmentation and collation."""
