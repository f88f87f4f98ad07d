"""What surrounds the network: datasets, training, inference and evaluation."""

from models.moved import keep_old_paths

keep_old_paths()
