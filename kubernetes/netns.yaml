# hetero-netns's daemons, which have no use for the API server. `offpath deploy` gives each node
# the key, and in netns-link its DPU's address on the fabric.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: offpath-netns-host, namespace: offpath}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: offpath-netns-host}
  template:
    metadata:
      labels: {app.kubernetes.io/name: offpath-netns-host}
    spec:
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      hostNetwork: true
      hostPID: true
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: offpath/dpu, operator: DoesNotExist}]
      containers:
        - name: daemon
          image: localhost/offpath:0.1.0
          command: [offpath-netns, daemon, --side, host, --link, "@/etc/offpath/netns-link", --node, "$(NODE)"]
          args: [--key-file, /etc/offpath/secrets/cluster-key]
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          startupProbe:
            exec: {command: [offpath-netns, status]}
            periodSeconds: 1
            failureThreshold: 60
            timeoutSeconds: 10
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          # It enters pods' network namespaces, sets their sysctls and loads eBPF programs.
          securityContext: {privileged: true}
          volumeMounts:
            - {name: state, mountPath: /run/offpath-netns}
            - {name: namespaces, mountPath: /var/run/netns, mountPropagation: HostToContainer}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: link, mountPath: /etc/offpath/netns-link, readOnly: true}
            - {name: key, mountPath: /etc/offpath/secrets/cluster-key, readOnly: true}
      volumes:
        - {name: state, hostPath: {path: /run/offpath-netns, type: DirectoryOrCreate}}
        - {name: namespaces, hostPath: {path: /run/netns, type: DirectoryOrCreate}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: link, hostPath: {path: /etc/offpath/netns-link, type: File}}
        - {name: key, hostPath: {path: /etc/offpath/secrets/cluster-key, type: File}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: offpath-netns-dpu, namespace: offpath}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: offpath-netns-dpu}
  template:
    metadata:
      labels: {app.kubernetes.io/name: offpath-netns-dpu}
    spec:
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      hostNetwork: true
      hostPID: true
      tolerations: [{key: offpath/dpu, operator: Exists}]
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: offpath/dpu, operator: Exists}]
      containers:
        - name: daemon
          image: localhost/offpath:0.1.0
          command: [offpath-netns, daemon, --side, dpu, --link, "@/etc/offpath/netns-link", --node, "$(NODE)"]
          args: [--key-file, /etc/offpath/secrets/cluster-key]
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          startupProbe:
            exec: {command: [offpath-netns, status]}
            periodSeconds: 1
            failureThreshold: 60
            timeoutSeconds: 10
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          # It enters pods' network namespaces, sets their sysctls and loads eBPF programs.
          securityContext: {privileged: true}
          volumeMounts:
            - {name: state, mountPath: /run/offpath-netns}
            - {name: namespaces, mountPath: /var/run/netns, mountPropagation: HostToContainer}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: link, mountPath: /etc/offpath/netns-link, readOnly: true}
            - {name: key, mountPath: /etc/offpath/secrets/cluster-key, readOnly: true}
      volumes:
        - {name: state, hostPath: {path: /run/offpath-netns, type: DirectoryOrCreate}}
        - {name: namespaces, hostPath: {path: /run/netns, type: DirectoryOrCreate}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: link, hostPath: {path: /etc/offpath/netns-link, type: File}}
        - {name: key, hostPath: {path: /etc/offpath/secrets/cluster-key, type: File}}
