"""The server: one process that keeps the records, decides what starts where, and serves the API and the console.

main.py       the process, and the list of features
subjects.py   builds the parts that every server has
sockets.py    the listening sockets, and TLS
settings.py   the settings that parts read; config/ reads them from config.toml
routes.py     the routes about the server itself; doctor.py has the checks behind `rota doctor`

core/         what all parts share: the live runs, hooks, background tasks, the audit log and the database
http/         the API's application, authentication and rate limits, and the shell of the web console

people/       users, teams, projects and signing in
pools/        pools, nodes and computes
quotas/       limits, prices and credits
runs/         submitting runs, acting on them and reading their output
scheduler/    the queue, and the loop that calls the planner
attempts/     starting an attempt on its engine, and following it to its end
features/     one folder for each feature that is built on those

backups/      `rota backup` and `rota restore`, which run as a process of their own
demo/         `rota demo`
"""
