"""The network: from cfg text to a multi-head model, and its files."""

import lazy_loader

# The names in __init__.pyi load on first use, so that `--help` and the ONNX back ends start without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
