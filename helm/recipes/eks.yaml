# EKS, with a node group that scales from zero. EKS does not taint GPU nodes: give the group the taint below.
#
# The Cluster Autoscaler knows an empty group by the tags of its Auto Scaling group:
#   k8s.io/cluster-autoscaler/node-template/label/k8s.amazonaws.com/accelerator = nvidia-a10g
#   k8s.io/cluster-autoscaler/node-template/taint/nvidia.com/gpu                = present:NoSchedule
# Give its nodes that label too, so that the autoscaler waits for their GPUs to appear.
#
# With Karpenter, allow the instance type in a NodePool that has the taint. No tags are needed.
config:
  pools:
    - model: A10G
      per_node: 1
      max_nodes: 4
      startup: 10m
      # Not nvidia.com/gpu.product: no autoscaler knows that label before a node runs.
      node_selector: {node.kubernetes.io/instance-type: g5.2xlarge}
      taints: ["nvidia.com/gpu=present:NoSchedule"]
  pod:
    override:
      start_timeout: 900 # a new node has to pull the image
