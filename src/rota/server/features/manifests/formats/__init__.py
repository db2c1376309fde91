"""Manifests: YAML files that say what should exist."""
