"""What [yolo] and [anchor_free] share: one form of prediction, and how it is matched, taught and decoded.

A prediction is a row: centre x, centre y, width and height in input pixels, the objectness logit, and the class logits.
A head without objectness has its highest class logit in that place, and its scores are its classes' chances alone.
"""
