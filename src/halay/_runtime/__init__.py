"""This process as a member of a job: init and shutdown, its place, and its process sets."""
