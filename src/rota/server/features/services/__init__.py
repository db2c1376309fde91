"""Runs that are kept up: the replicas of services, and query engines."""
