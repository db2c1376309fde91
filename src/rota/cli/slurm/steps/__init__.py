"""srun inside a job. It talks only to supervisors, so it works while the server is down."""
