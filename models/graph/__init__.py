"""A whole cfg as a checked graph of layers, heads and tasks. Nothing here imports torch."""
