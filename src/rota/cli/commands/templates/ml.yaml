name: ml
version: v1
type: compute
description: GPU nodes, for training
compute:
  dataplane: hub # the pool; hub is the default one
  purpose: gpu
  # resource: amd.com/gpu # what --gpus counts, where that is not NVIDIA's
  nodePool:
    nodeSelector: # a node must have all of these labels
      purpose: ml
    tolerations: # it may have these taints
      - key: nvidia.com/gpu
        operator: Exists
        effect: NoSchedule
