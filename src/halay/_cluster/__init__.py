"""Clusters on demand. `operations` is the way in, for the command line and for the console alike."""
