"""What [yolo] and [anchor_free] share: one form of prediction, with its assignment, loss and decoding.

A prediction is a row: centre x, centre y, width and height in input pixels, the objectness logit, and the class logits.
A head without objectness has its highest class logit in that place, and its scores are the class probabilities alone.
"""
