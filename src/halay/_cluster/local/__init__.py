"""Nodes on this machine, made with bubblewrap."""
