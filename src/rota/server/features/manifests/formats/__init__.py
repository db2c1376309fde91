"""Reading and writing the YAML of manifests and task files, with a file and line in every error.

Task files have the shape that Transformer Lab gave them. task_files.py reads one into a script and submit options, and
task_parameters.py has its parameters and its sweep.
"""
