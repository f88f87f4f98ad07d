"""A folder for each family of layers: spec.py has its keys and shape rules, and layer.py its modules.

They are two files so that a cfg can be checked, and an oversized one refused, without loading torch.
Maps are (batch, channels, height, width).
"""

from importlib import import_module
from pkgutil import iter_modules

for _family in iter_modules(__path__):
    if _family.ispkg:
        import_module(f".{_family.name}.spec", __name__)
