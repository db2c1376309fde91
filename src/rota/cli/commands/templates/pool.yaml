name: local
version: v1
type: pool
pool: # the keys of `rota pool set`; one that is left out goes back to its default
  engine: local
  order: fairshare
  price:
    gpu: 1.50
