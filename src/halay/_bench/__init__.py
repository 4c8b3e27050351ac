"""`halay bench`: Halay measured beside its peers, in one run.

Each contestant is a job under its own launcher, alive for the whole run. Its ranks (the package `rank`) sleep
until this process asks them for a measurement, so the contestants take turns with no start-up between them.
"""
