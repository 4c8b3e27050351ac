"""Where the time goes: the timeline, and the summary of `--profile`. Nothing here is imported unless one is on.

engine -> recorder -> trace -> line -> scribe (a process beside rank 0) -> trace_file, or the launcher's
                   -> tally -> reports -> the launcher -> summary
"""
