"""[attributes]: named values of each object, such as its colour, or whether it wears a helmet."""
