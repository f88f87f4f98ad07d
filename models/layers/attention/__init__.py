"""[attention]: self-attention over all the cells of a map."""
