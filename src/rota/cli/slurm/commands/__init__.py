"""One module for each Slurm-named command, with a function of the same name. scontrol has two more for its verbs."""
