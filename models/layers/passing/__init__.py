"""[dropout] and [empty]: layers that pass their input on."""
