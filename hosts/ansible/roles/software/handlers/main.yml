---
- name: Make Offpath's user and folders, and see that its daemon runs here
  listen: Take up Offpath's files
  ansible.builtin.shell: >-
    systemd-sysusers offpath.conf && systemd-tmpfiles --create offpath.conf && offpathd --version
  changed_when: true

# That enables offpath.path too.
- name: Start Offpath's service at each boot
  listen: Take up Offpath's files
  ansible.builtin.systemd_service:
    name: offpath.service
    enabled: true
    daemon_reload: true
