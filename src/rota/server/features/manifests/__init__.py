"""Manifests: YAML files that say what should exist, for `rota apply`, `get` and `delete`.

A feature adds a type with a `Format`, which reads and writes its body, and a `Kind`, which applies it.
"""
