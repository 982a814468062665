# For `kube-scheduler --config`. Replace KUBECONFIG with the path of the scheduler's own, and
# DPU_ADDRESS with the address of the node that runs the extender.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  kubeconfig: KUBECONFIG
extenders:
  - urlPrefix: http://DPU_ADDRESS:7410
    prioritizeVerb: prioritize
    # An image then outweighs a difference in load, but not a PreferNoSchedule taint.
    weight: 3
    nodeCacheCapable: true
    # While the DPU is down, pods are placed as if there were no extender.
    ignorable: true
    httpTimeout: 1s
