"""A seeded campaign of faults against a real shared server. docs/internals/faults.md describes it."""
