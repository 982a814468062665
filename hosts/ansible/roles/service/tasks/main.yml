---
- name: Start the service on what has been delivered
  ansible.builtin.systemd_service:
    name: offpath.service
    state: restarted

# A note on the machine takes the place of a handler, which an interrupted run would lose.
- name: Note what the service was started on
  ansible.builtin.copy:
    content: "{{ offpath_start_digest }}"
    dest: /var/lib/offpath/app/.started
    mode: "0600"
