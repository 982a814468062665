---
- name: Install Python, which the other tasks need
  ansible.builtin.raw: >-
    apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq python3 python3-apt
  when: offpath_python
  changed_when: true

# Before anything reads a certificate or a file's time.
- name: Set the clock
  ansible.builtin.command: date --set @{{ now().timestamp() | int }}
  when: offpath_clock
  changed_when: true

- name: Install packages, and start none of their services
  ansible.builtin.apt:
    name: "{{ offpath_packages }}"
    install_recommends: false
    update_cache: true
    policy_rc_d: 101
  when: offpath_packages | length > 0

- name: Keep those servers from starting at boot
  ansible.builtin.systemd_service:
    name: "{{ item }}.service"
    enabled: false
  loop: "{{ offpath_quieted }}"

- name: Install Offpath's programs
  when: offpath_programs is not none
  block:
    - name: Copy Offpath's files
      ansible.builtin.copy:
        src: "{{ offpath_programs }}"
        dest: /var/cache/offpath-files.new
        mode: "0644"

    # Enabling the service enables offpath.path too. The archive gets its name last, as a sign of that.
    - name: Put them in place, make Offpath's user and folders, and see that its daemon runs here  # noqa: command-instead-of-module
      ansible.builtin.shell: >-
        tar --extract --file /var/cache/offpath-files.new --directory /
        && systemd-sysusers offpath.conf && systemd-tmpfiles --create offpath.conf && offpathd --version
        && systemctl daemon-reload && systemctl enable offpath.service
        && mv /var/cache/offpath-files.new /var/cache/offpath-files.tar
      changed_when: true
