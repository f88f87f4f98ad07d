"""Adding, extracting and merging heads, and carrying weights between two models."""
