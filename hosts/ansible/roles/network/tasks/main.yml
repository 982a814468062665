---
# It leaves alone every port that none of its files names, so ifupdown or NetworkManager can stay.
# Enabling the unit would also make each boot wait for a port of networkd's to be online.
- name: Run systemd-networkd, now and at each boot  # noqa: command-instead-of-module
  ansible.builtin.shell: >-
    systemctl add-wants multi-user.target systemd-networkd.service && systemctl start systemd-networkd.service
  when: offpath_networkd
  changed_when: true

# A missing address may be from a run that was interrupted after it wrote the files.
- name: Read the ports' files
  ansible.builtin.shell: "! systemctl is-active --quiet systemd-networkd.service || networkctl reload"
  when: offpath_reloads_ports or offpath_awaited | length > 0
  changed_when: offpath_reloads_ports

- name: Wait for the addresses, which need their `interface` to exist and to be free
  ansible.builtin.command:
    argv: [ip, -oneline, address, show, to, "{{ item.key }}"]
  loop: "{{ offpath_awaited | dict2items }}"
  loop_control:
    label: "{{ item.key }} on {{ item.value }}"
  register: network_address
  until: network_address.stdout | length > 0
  retries: 10
  delay: 1
  changed_when: false
