"""[yolo]: boxes as corrections to anchors, as in Darknet."""
