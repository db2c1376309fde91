"""The scheduling algorithm: `plan.plan` takes a snapshot and the time, and returns what to start and preempt.

snapshot.py    its input and its output
plan.py        one pass over the queue
order.py       the order of waiting runs; history.py has the decayed usage for fair share
fit.py         where and when a run fits, using timeline.py and slot_choices.py
preemption.py  which runs to preempt
line.py        the order of those that wait, and their starts behind a cap
reasons.py     why each run waits, in sentences

Nothing here does I/O or reads a clock. The words that it uses:

- An *ask* is what the planner needs to know of a run, and a *holder* is a run that has resources.
- A *borrower* is a preemptible run, and every other run is *entitled*.
- A *promise* is a backfill reservation: a future start that later runs may not delay. It lasts for one pass.
- A *cap* is an upper bound on what the runs of one scope may hold together.
"""
