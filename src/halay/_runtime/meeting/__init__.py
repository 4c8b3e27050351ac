"""How the ranks of a job find each other, under each launcher.

Ranks that are known to share a host need only a Unix socket. Otherwise each hands in a card and is given a seat, by
way of whatever the launcher offers: our own agents, MPI, torchrun's store, or a port on the first node of a Slurm step.
"""
