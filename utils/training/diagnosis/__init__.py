"""`--diagnose`: how hard each task pulls on the trunk, and whether tasks pull against each other."""
