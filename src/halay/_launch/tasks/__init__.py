"""Jobs in the tasks of another scheduler, such as Spark. Nothing logs in: each task has called the launcher.

    launcher <- link -> switchboard <- TCP -> guardian -> agent -> ranks
                                    <- TCP -> the host's other tasks

There is a task for each rank. The first of each host runs the guardian, and the others only keep their ranks' room.
"""
