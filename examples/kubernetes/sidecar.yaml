# A web server on the host, behind HAProxy on the DPU. `offpath kubernetes sandbox` has the image.
apiVersion: v1
kind: ConfigMap
metadata: {name: web}
data:
  index.html: |
    Hello from the app.
  haproxy.cfg: |
    global
        maxconn 100
    defaults
        mode http
        timeout connect 5s
        timeout client 30s
        timeout server 30s
    listen inbound
        bind :15006
        http-response set-header x-original-destination %[dst]:%[dst_port]
        server app 127.0.0.1:8080
    listen outbound
        bind 127.0.0.1:15001
        server original 0.0.0.0
    listen whereabouts
        bind 127.0.0.1:15000
        http-request return status 200 content-type text/plain lf-string "The proxy is on $NODE.\n"
---
apiVersion: v1
kind: Pod
metadata:
  name: web
  annotations:
    heteropod.offpath/dpu-containers: proxy
    heteropod.offpath/intercept: inbound=15006,outbound=15001,uid=1337
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: app
      image: localhost/proxy:1
      command: [busybox, httpd, -f, -p, "8080", -h, /files]
      volumeMounts: [{name: files, mountPath: /files}]
    - name: proxy
      image: localhost/proxy:1
      command: [haproxy, -f, /files/haproxy.cfg]
      env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
      securityContext: {runAsUser: 1337}
      readinessProbe: {tcpSocket: {port: 15006}, periodSeconds: 1}
      volumeMounts: [{name: files, mountPath: /files}]
  volumes: [{name: files, configMap: {name: web}}]
