"""From cfg text to a checked graph: sections, keys, shapes, strides and tasks. Nothing here needs torch."""
