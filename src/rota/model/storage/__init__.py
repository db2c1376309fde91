"""The values that describe what a run is given: mounts, workspaces, volumes, buckets, images and secrets."""
