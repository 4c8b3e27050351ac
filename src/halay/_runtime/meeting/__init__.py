"""How the ranks of a job find each other, under each launcher.

Ranks that are known to share a host need only a Unix socket. Otherwise each hands in a card and is given a seat, by
way of whatever the launcher offers: our own agents, MPI, torchrun's store, an actor of Ray's, or else a port of the
first rank's.
"""
