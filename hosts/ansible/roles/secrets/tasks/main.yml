---
- name: Close the secrets' folder to all but root
  ansible.builtin.file:
    path: /etc/offpath/secrets
    state: directory
    owner: root
    mode: "0700"

- name: Deliver the secrets
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: /etc/offpath/secrets/{{ item | basename }}
    owner: root
    group: root
    mode: "0600"
  loop: "{{ offpath_secrets }}"
  loop_control:
    label: "{{ item | basename }}"
  diff: false
