"""Imports another tool's ONNX detector as a cfg and weights.

`importing.py` has the steps in order, and `families/` what is particular to each family of detectors. Only the graph's
structure and numbers are read, never the names or the order of its nodes.
"""
