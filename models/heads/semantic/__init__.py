"""[semantic]: a class for each pixel, from a light top-down path over the backbone's and the neck's maps."""
