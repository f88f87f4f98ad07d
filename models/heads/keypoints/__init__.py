"""[keypoints]: each prediction guesses where its object's points are, and a heatmap for each point settles it."""
