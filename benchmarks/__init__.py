"""Measurements, each against a peer in the same run. Run one with `python benchmarks/NAME.py --help`."""
