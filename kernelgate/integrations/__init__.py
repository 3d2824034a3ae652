"""Our kernels inside other libraries, and their calls in our terms. Nothing here imports pytest or the machinery."""
