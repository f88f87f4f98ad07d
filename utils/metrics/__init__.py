"""Average precision, accuracy, and the `Scores` that hold them."""
