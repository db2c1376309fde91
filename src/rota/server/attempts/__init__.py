"""Attempts. An attempt is one execution of a run on an engine, and a requeue or a retry makes another.

service.py         starts each attempt, follows it and stops it
launches.py        gathers what an engine needs to start one
listeners.py       reads each engine's reports
endings.py         decides what an outcome means for the run
backoff.py         delays a run whose attempts keep ending at once
stage_out.py       waits for a run's writes to reach its buckets
gpu_use.py         adds up busy and idle GPU time
exec_endpoint.py   runs commands and opens ports in a running attempt; exec_protocol.py is its API
"""
