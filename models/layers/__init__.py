"""The built-in layers. spec.py has each section's keys and shape rule, and layer.py its module.

They are two files so that a cfg can be checked, and an oversized one refused, without loading torch.
Feature maps are (batch, channels, height, width).
"""

from importlib import import_module

for _spec in (".spec", ".backbone.spec"):  # Importing a spec registers its sections.
    import_module(_spec, __name__)
