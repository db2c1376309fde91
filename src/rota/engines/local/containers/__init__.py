"""Runs the local engine's work in images, through Docker or Podman, and builds those images."""
