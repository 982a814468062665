# Its name puts it first for `kubectl apply -f kubernetes/`.
apiVersion: v1
kind: Namespace
metadata:
  name: offpath
  labels:
    # hetero-netns enters pods' namespaces, and the daemons use their nodes' networks.
    pod-security.kubernetes.io/enforce: privileged
