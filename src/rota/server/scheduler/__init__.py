"""The scheduler: keeps the queue, gives snapshots of it to `rota.planner`, and carries out the plans."""
