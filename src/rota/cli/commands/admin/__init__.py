"""Commands for admins: the server, pools, machines, people and limits."""
