"""Runs each attempt on cloud machines of its own, which SkyPilot starts."""
