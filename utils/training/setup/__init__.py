"""Building a run's model from a cfg, weights and datasets. Whatever is fitted to the data is here."""
