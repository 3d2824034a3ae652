"""Our kernels inside other libraries. Nothing here imports pytest or the machinery."""
