---
- name: Write the inventory, and this machine's name and address
  ansible.builtin.copy:
    content: "{{ item.value }}"
    dest: /etc/offpath/{{ item.key }}
    mode: "0644"
  loop: "{{ offpath_identity | dict2items }}"
  loop_control:
    label: "{{ item.key }}"

# A role's image serves many machines, and k3s tells them apart by this. A stock one has its own.
- name: Set the host name
  ansible.builtin.shell: >-
    for file in /proc/sys/kernel/hostname {{ '/etc/hostname' if offpath_flavour == 'debian' else '' }};
    do echo {{ inventory_hostname | quote }} >"$file" || exit; done
  when: offpath_flavour != 'stock' and offpath_hostname != inventory_hostname
  changed_when: true

- name: Reserve hugepages
  when: offpath_hugepages > 0
  block:
    - name: Reserve hugepages at each boot
      ansible.builtin.copy:
        content: "vm.nr_hugepages = {{ offpath_hugepages }}\n"
        dest: /etc/sysctl.d/90-offpath-hugepages.conf
        mode: "0644"

    # The kernel gives as many as it can find, and says nothing of the rest.
    - name: Reserve hugepages now
      ansible.builtin.shell: >-
        echo {{ offpath_hugepages }} >/proc/sys/vm/nr_hugepages && cat /proc/sys/vm/nr_hugepages
      when: offpath_hugepages_now < offpath_hugepages
      register: machine_hugepages
      changed_when: true

    - name: Check the hugepages
      ansible.builtin.fail:
        msg: >-
          {{ inventory_hostname }} has room for only {{ machine_hugepages.stdout }} of its
          {{ offpath_hugepages }} hugepages; reboot it, or lower `hugepages`
      when: machine_hugepages.stdout | default(offpath_hugepages) | int < offpath_hugepages

- name: Reserve no hugepages at the next boot
  ansible.builtin.file:
    path: /etc/sysctl.d/90-offpath-hugepages.conf
    state: absent
  when: offpath_hugepages == 0 and '90-offpath-hugepages.conf' in offpath_found
