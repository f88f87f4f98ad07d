"""A folder for each kind of head. `kind.py` says what a head must provide, and `branch.py` an instance branch.

In a folder, spec.py has the cfg section, layer.py the module, loss.py the loss terms, and decode.py the decoding.
Only layer.py and loss.py import torch, so a cfg is checked and an ONNX model runs without it.
"""

from importlib import import_module

# Importing a spec registers its section and any field. Scores and output files list fields in this order.
_FOLDERS = "detection.anchor detection.anchor_free oriented classify semantic masks keypoints attributes"
for _folder in _FOLDERS.split():
    import_module(f".{_folder}.spec", __name__)
