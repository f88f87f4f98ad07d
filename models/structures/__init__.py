"""The data that all parts exchange: boxes, `Instances` and its fields, and single detections."""
