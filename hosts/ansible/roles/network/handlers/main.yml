---
- name: Read the ports' files
  ansible.builtin.command: networkctl reload
  when: offpath_has_networkd
  changed_when: true
