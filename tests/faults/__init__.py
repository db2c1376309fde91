"""A seeded campaign of faults against a real shared server. docs/faults.md describes it."""
