"""A file for each format of labels. Each gives a `Listing`; cleaning and reporting are shared."""
