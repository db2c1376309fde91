"""Reading and writing the YAML of manifests and task files, with a file and line in every error."""
