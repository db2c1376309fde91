"""What runs produce.

streams.py     logs and input
artifacts.py   the files in a run's outputs folder
metrics.py     the metrics that a job reports, and a sweep's trials
samples.py     the history of a run's resource use; policy.py has its arithmetic
routes.py      the API, with artifact_routes.py and metrics_routes.py; pages.py has the console's log and downloads
"""
