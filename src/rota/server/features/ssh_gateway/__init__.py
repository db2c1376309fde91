"""An SSH server in front of every run, so that no image needs one. It has no port: the API carries its connections."""
