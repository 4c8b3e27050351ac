"""DistributedOptimizer(shard=True): each rank keeps the state of a share of the elements, and updates that share."""
