"""Runs each attempt on machines of its own, which SkyPilot starts."""
