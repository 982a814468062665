---
- name: Give the ports their addresses
  ansible.builtin.template:
    src: port.network.j2
    dest: /etc/systemd/network/10-offpath-{{ item.key }}.network
    mode: "0644"
  loop: "{{ offpath_ports | dict2items | selectattr('value.interface') }}"
  loop_control:
    label: "{{ item.key }}"
  notify: Read the ports' files

- name: Drop the ports that the inventory no longer has
  ansible.builtin.file:
    path: /etc/systemd/network/10-offpath-{{ item }}.network
    state: absent
  loop: [fabric, external, link]
  when:
    - not offpath_ports[item].interface | default(none)
    - "'10-offpath-' ~ item ~ '.network' in offpath_found"
  notify: Read the ports' files

# It leaves alone every port that none of its files names, so ifupdown or NetworkManager can stay.
- name: Run systemd-networkd
  when:
    - not offpath_has_networkd
    - offpath_ports.values() | selectattr('interface') | list | length > 0
  block:
    # Enabling the unit would also make each boot wait for a port of networkd's to be online.
    - name: Start systemd-networkd at each boot
      ansible.builtin.command:  # noqa: command-instead-of-module
        cmd: systemctl add-wants multi-user.target systemd-networkd.service
      changed_when: true

    - name: Start systemd-networkd now
      ansible.builtin.systemd_service:
        name: systemd-networkd.service
        state: started

- name: Apply the addresses
  ansible.builtin.meta: flush_handlers

# Not the link, whose interface comes and goes with the DPU.
- name: Wait for the addresses, which need their `interface` to exist and to be free
  ansible.builtin.command:
    argv: [ip, -oneline, address, show, to, "{{ item.value.address.split('/')[0] }}"]
  loop: "{{ offpath_ports | dict2items | rejectattr('key', 'eq', 'link') }}"
  loop_control:
    label: "{{ item.value.address }} on {{ item.value.interface or 'any interface' }}"
  when: item.value.address not in offpath_addresses
  register: network_address
  until: network_address.stdout | length > 0
  retries: 10
  delay: 1
  changed_when: false
