"""Real SSH hosts and a real Slurm on one machine, in namespaces with no route out."""
