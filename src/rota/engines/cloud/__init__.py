"""Runs each attempt on cloud machines of its own, which SkyPilot starts.

engine.py     the engine; settings.py has a pool's settings, and providers.py how the clouds differ
lifecycle.py  launches and terminates an attempt's machines; attempts.py stores its state
machines.py   one machine, and the files that it is sent
watching.py   follows the job, and brings back its results
sweeps.py     terminates stray machines
watchdog.py   the script by which a machine halts itself once its server is gone
skypilot.py   installs SkyPilot, and calls worker/ with the requests in messages.py
"""
