"""[masks]: each object's mask is a weighted sum of the image's prototypes, within its box (Bolya et al., 2019)."""
