"""Distribution of scripts that know nothing of ranks: `halay run --auto`, `--split-data` and `--shard`.

Every rank runs the whole script. Rank 0's run is the one that counts, and the others help with its model calls.
"""
