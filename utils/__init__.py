"""What surrounds the network: datasets, training, inference and evaluation."""
