"""[backbone]: a pretrained timm network."""
