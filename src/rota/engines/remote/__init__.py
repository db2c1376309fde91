"""How engines reach other machines: logins, the remote helper, and remote spools with their copies and tunnels."""
