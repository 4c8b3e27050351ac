"""A rank's side of elastic training, for every framework: states, the retry loop, and checkpoints."""
