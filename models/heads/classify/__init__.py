"""[classify]: one class for the whole image."""
