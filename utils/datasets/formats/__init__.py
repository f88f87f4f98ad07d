"""A reader for each format of labels.

A reader's module has `claim(split)`, which returns a file that shows the split to be in its format or else None, and
`read(split)`, which returns a `Listing`. Repairing the labels is left to `utils.datasets.cleaning`.
"""
