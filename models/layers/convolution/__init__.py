"""[convolutional]."""
