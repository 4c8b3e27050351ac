"""What each rank is doing, and whether it runs at all. Nothing is gathered until somebody asks.

    stall report, halay status -> desk (of an agent or switchboard) -> survey -> presence (in each rank)
    an agent, or else a peer   -> pulse                                       -> native/pulse.c

Under other launchers there is no desk, and the asker surveys the ranks of its own host.
"""
