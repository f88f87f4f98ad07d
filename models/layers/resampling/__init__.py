"""[upsample], [reorg3d] and [focus]."""
