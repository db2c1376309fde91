# The size of the engines that answer `rota query --cluster analytics`, and the depots that they read.
name: analytics
version: v1
type: cluster
cluster:
  compute: query-default
  minerva:
    replicas: 1
    resources:
      limits: {cpu: 2000m, memory: 2Gi}
    # depots:
    #   - address: dataos://results
