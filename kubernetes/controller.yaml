# Runs each split pod's other half, and keeps the two together.
apiVersion: v1
kind: ServiceAccount
metadata: {name: offpath-controller, namespace: offpath}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: offpath-controller}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: offpath-controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: offpath-controller}
subjects: [{kind: ServiceAccount, name: offpath-controller, namespace: offpath}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: offpath-controller, namespace: offpath}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: offpath-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: offpath-controller}
    spec:
      serviceAccountName: offpath-controller
      priorityClassName: system-cluster-critical
      # It must outlive any DPU.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: offpath/dpu, operator: DoesNotExist}]
      containers:
        - name: controller
          image: localhost/offpath:0.1.0
          command: [offpath-k8s, controller]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            runAsUser: 65534
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
