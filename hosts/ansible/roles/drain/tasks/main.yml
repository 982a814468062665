---
# The gateway answers its open requests as it stops, for which it needs the other machines' parts.
- name: Stop the gateway before any part restarts
  when: >-
    ansible_play_hosts | map('extract', hostvars) | selectattr('offpath_is_running')
    | selectattr('offpath_has_changed') | list | length > 0
  ansible.builtin.systemd_service:
    name: offpath.service
    state: stopped
  register: drain_gateway
