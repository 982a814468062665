# Scores nodes for kube-scheduler, on each DPU that has the label heteropod.offpath/extender=true.
apiVersion: v1
kind: ServiceAccount
metadata: {name: offpath-extender, namespace: offpath}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: offpath-extender}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: offpath-extender}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: offpath-extender}
subjects: [{kind: ServiceAccount, name: offpath-extender, namespace: offpath}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: offpath-extender, namespace: offpath}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: offpath-extender}
  template:
    metadata:
      labels: {app.kubernetes.io/name: offpath-extender}
    spec:
      serviceAccountName: offpath-extender
      nodeSelector: {heteropod.offpath/extender: "true"}
      tolerations: [{key: offpath/dpu, operator: Exists}]
      # kube-scheduler takes a URL, and cannot look a Service up.
      hostNetwork: true
      containers:
        - name: extender
          image: localhost/offpath:0.1.0
          command: [offpath-k8s, extender, --address, "$(NODE_IP)", --port, "7410"]
          env:
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          readinessProbe:
            httpGet: {port: 7410, path: /ready}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            runAsUser: 65534
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
