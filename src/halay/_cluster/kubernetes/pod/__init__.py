"""Scripts that run in a pod, beside the kit's. They use only the standard library of the image's Python."""
