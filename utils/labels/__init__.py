"""The label types. Each says how its labels are read, warped, collated, scored, drawn and written."""

from importlib import import_module

for _module in ("boxes", "classes", "numbers", "regions"):  # Importing one registers its label type.
    import_module(f".{_module}", __name__)
