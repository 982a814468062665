---
# The gateway answers its open requests as it stops, for which it needs the other machines' parts.
- name: Stop the gateway before any part restarts
  ansible.builtin.systemd_service:
    name: offpath.service
    state: stopped
  when: offpath_drains
