name: default # or user-NAME, team-NAME or project-NAME
version: v1
type: limits
limits: # the keys of `rota limits set`; one that is left out is inherited
  gpueq: 2
  max_runtime: 2d
