"""From a model and data to a trained checkpoint. step.py is the place to start."""

import lazy_loader

# The names in __init__.pyi load on first use, so that `--help` can read the settings without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
