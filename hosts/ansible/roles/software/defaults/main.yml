---
software_everywhere: [ibverbs-providers, iproute2, librdmacm1, util-linux]
# The load generator, and the proxy and server of the baselines.
software_by_role:
  worker: [nginx]
  dpu: []
  ingress: [nginx]
  client: [wrk]
  control: []
software_archive: /var/cache/offpath-files.tar
