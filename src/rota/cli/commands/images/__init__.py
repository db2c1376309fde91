"""`rota image`, and the Dockerfiles that it writes."""
