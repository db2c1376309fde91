"""`rota doctor --test`: proves a pool with small real jobs, through the ordinary API and as the ordinary user.

jobs.py      the jobs' scripts, and how they are submitted, followed and cleared away
verdicts.py  what each job's result proves
run.py       the order of the steps, and the report
"""
