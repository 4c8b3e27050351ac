"""Public bug reports against Horovod and its peers, each tried on Halay. A test's docstring names its report."""
