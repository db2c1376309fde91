name: query
version: v1
type: compute
description: Nodes with plenty of memory, for queries
compute:
  dataplane: hub # the pool; hub is the default one
  purpose: query
  nodePool:
    nodeSelector: # a node must have all of these labels
      purpose: query
    tolerations: # it may have these taints
      - key: dedicated
        operator: Equal
        value: query
        effect: NoSchedule
