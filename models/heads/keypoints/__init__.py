"""[keypoints]: each prediction regresses its object's keypoints, and a heatmap for each keypoint refines them."""
