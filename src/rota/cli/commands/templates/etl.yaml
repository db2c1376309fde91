name: etl
version: v1
type: compute
description: Nodes without GPUs, for preparing data
compute:
  dataplane: hub # the pool; hub is the default one
  purpose: runnable
  nodePool:
    nodeSelector: # a node must have all of these labels
      purpose: etl
    tolerations: # it may have these taints
      - key: dedicated
        operator: Equal
        value: etl
        effect: NoSchedule
