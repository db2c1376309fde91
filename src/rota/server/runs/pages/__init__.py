"""The console's pages about runs.

overview.py   the front page, and a node's page
slots.py      which run holds each slot of each node
runs.py       the list of runs, and one run's page with its buttons
charts.py     the charts on that page
"""
