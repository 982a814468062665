---
- name: Install Python, which the other tasks need
  ansible.builtin.raw: >-
    apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq python3 python3-apt
  when: not offpath_has_python
  changed_when: true

- name: Install the tools
  vars:
    software_wanted: >-
      {{ software_everywhere + offpath_duties | map('extract', software_by_role) | flatten }}
    software_missing: "{{ software_wanted | difference(offpath_packages) | sort }}"
  when: offpath_flavour == 'stock' and software_missing | length > 0
  block:
    - name: Install packages, and start none of their services
      ansible.builtin.apt:
        name: "{{ software_missing }}"
        install_recommends: false
        update_cache: true
        policy_rc_d: 101

    - name: Keep that nginx from serving port 80 after a reboot
      ansible.builtin.systemd_service:
        name: nginx.service
        enabled: false
      when: "'nginx' in software_missing and 'nginx-common' not in offpath_packages"

- name: Copy Offpath's files
  ansible.builtin.copy:
    src: "{{ offpath_files }}"
    dest: "{{ software_archive }}"
    mode: "0644"

- name: Put Offpath's files in place
  ansible.builtin.unarchive:
    src: "{{ software_archive }}"
    remote_src: true
    dest: /
  notify: Take up Offpath's files

- name: Run the engine as root, as DOCA needs on a BlueField
  ansible.builtin.copy:
    src: "{{ offpath_drop_in }}"
    dest: /etc/systemd/system/offpath.service.d/
    mode: "0644"
  when: offpath_drop_in is not none
  notify: Take up Offpath's files

- name: Have Offpath's user and units ready for the other roles
  ansible.builtin.meta: flush_handlers
