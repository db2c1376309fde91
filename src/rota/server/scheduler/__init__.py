"""The scheduler: keeps the queue, gives snapshots of it to `rota.planner`, and carries out the plans.

service.py           the loop
queue.py             the planner's view of the runs
snapshot_builder.py  adds each waiting run's price, priority, nodes and caps
fair_share.py        each person's past usage; its decay is in rota/planner/history.py
plan_applier.py      carries out a plan's starts and preemptions
routing.py           moves waiting runs between pools
deferrals.py         keeps runs out of the queue until their time to begin, or the end of a backoff
pages.py             the console's scheduling page
"""
