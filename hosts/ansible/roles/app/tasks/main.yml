---
# The app's folder is replaced as a whole, so that no file of an older app stays in it.
- name: Stop the old app
  ansible.builtin.systemd_service:
    name: offpath.service
    state: stopped
  when: offpath_stops and not offpath_drains

- name: Remove the old app
  ansible.builtin.file:
    path: /var/lib/offpath/app
    state: absent
  when: offpath_removes_app

- name: Install the app
  when: offpath_app is not none
  block:
    - name: Make the app's folder, which may hold keys of its own
      ansible.builtin.file:
        path: /var/lib/offpath/app
        state: directory
        owner: root
        group: offpath
        mode: "0750"

    - name: Unpack the app
      ansible.builtin.unarchive:
        src: "{{ offpath_app }}"
        dest: /var/lib/offpath/app

    - name: Note that the app is whole
      ansible.builtin.copy:
        content: "{{ offpath_app_digest }}"
        dest: /var/lib/offpath/app/.digest
        mode: "0600"
