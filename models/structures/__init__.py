"""The data that all parts exchange: boxes, `Instances` and its fields, and single detections."""

from importlib import import_module

# The built-in fields live with their heads. This registers them, so that `Instances` takes them from the start.
import_module("..heads", __name__)
