# Splits a pod as it is created.
apiVersion: v1
kind: ServiceAccount
metadata: {name: offpath-webhook, namespace: offpath}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: offpath-webhook}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  # To publish the certificate that it makes when it starts.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [offpath]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: offpath-webhook}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: offpath-webhook}
subjects: [{kind: ServiceAccount, name: offpath-webhook, namespace: offpath}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: offpath}
webhooks:
  - name: split.heteropod.offpath
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 15
    clientConfig:
      service: {name: offpath-webhook, namespace: offpath, path: /split}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods, pods/status]}
    # No other pod waits for the webhook, or fails while it is down.
    matchConditions:
      - name: sets-or-changes-our-annotations
        expression: >-
          ['dpu-containers', 'intercept', 'pair', 'side', 'offload', 'fallback'].exists(name,
            object.metadata.?annotations[?('heteropod.offpath/' + name)] != (oldObject == null
              ? optional.none() : oldObject.metadata.?annotations[?('heteropod.offpath/' + name)]))
---
apiVersion: v1
kind: Service
metadata: {name: offpath-webhook, namespace: offpath}
spec:
  selector: {app.kubernetes.io/name: offpath-webhook}
  ports: [{port: 443, targetPort: 8443}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: offpath-webhook, namespace: offpath}
spec:
  # Only one certificate is trusted at a time.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: offpath-webhook}
  template:
    metadata:
      labels: {app.kubernetes.io/name: offpath-webhook}
    spec:
      serviceAccountName: offpath-webhook
      priorityClassName: system-cluster-critical
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: offpath/dpu, operator: DoesNotExist}]
      containers:
        - name: webhook
          image: localhost/offpath:0.1.0
          command: [offpath-k8s, webhook, --listen, "0.0.0.0:8443"]
          env:
            - name: OFFPATH_REGISTRIES
              valueFrom:
                configMapKeyRef: {name: offpath, key: registries, optional: true}
          readinessProbe:
            httpGet: {scheme: HTTPS, port: 8443, path: /ready}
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
