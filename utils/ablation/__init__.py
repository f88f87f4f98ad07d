"""Ablations: training named arms with several seeds, and comparing them in one table."""
