"""Commands for files, workspaces, volumes, buckets, secrets and disk usage."""
