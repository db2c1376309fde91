"""Reservations, which are named instances for interactive work, and the stopping of idle runs.

service.py      finds a run by name or id, and checks that it can be entered
lifecycle.py    starts, stops, pauses, extends and retires a reservation
policy.py       what counts as activity, and when an idle run is due to stop
idle_reaper.py  warns and stops idle runs
"""
