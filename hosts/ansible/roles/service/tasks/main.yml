---
# A note on the machine takes the place of a handler, which an interrupted run would lose.
- name: Start the app
  when:
    - offpath_app_digest != ''
    - not offpath_is_running or offpath_has_changed or drain_gateway is changed
  block:
    - name: Start the service on what has been delivered
      ansible.builtin.systemd_service:
        name: offpath.service
        state: restarted

    - name: Note what the service was started on
      ansible.builtin.copy:
        content: "{{ offpath_digest }}"
        dest: /var/lib/offpath/app/.started
        mode: "0600"
