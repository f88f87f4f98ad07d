"""[anchor_free]: one prediction for each cell of each scale, from a box tower and a class tower."""
