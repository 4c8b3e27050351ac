"""Pure scheduling: from the same posts, every rank reaches the same plan. No I/O happens here."""
