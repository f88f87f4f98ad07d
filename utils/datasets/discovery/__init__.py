"""Finding a split's images and label files, and opening them as tables or documents."""
