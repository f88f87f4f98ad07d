"""[upsample] and [reorg3d]."""
