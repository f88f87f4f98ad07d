"""[maxpool] and [avgpool]."""
