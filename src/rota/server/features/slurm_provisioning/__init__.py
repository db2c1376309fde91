"""`rota cluster`: Slurm clusters that Rota installs on a lab's own machines, and keeps in step with its users.

model.py        a cluster's record, and what an admin asks for
service.py      creates, grows, shrinks, restarts and deletes clusters
controller.py   keeps one cluster's accounts and limits up to date
native_jobs.py  records the jobs that people submit to Slurm directly
hosts/          what is done on the machines, over ssh
"""
