---
# In one task, as each takes a DPU several seconds.
- name: Write and remove files of settings
  ansible.builtin.shell: |
    set -e
    {% for path, text in offpath_written.items() %}
    mkdir -p {{ path | dirname | quote }}
    printf %s {{ text | quote }} >{{ path | quote }}~
    chmod 644 {{ path | quote }}~
    mv {{ path | quote }}~ {{ path | quote }}
    {% endfor %}
    rm -f {{ offpath_removed | map('quote') | join(' ') }}
    {% if offpath_written | select('search', 'service.d') | list %}
    systemctl daemon-reload
    {% endif %}
    {% if offpath_written | select('search', 'rules.d') | list %}
    udevadm control --reload && udevadm trigger --subsystem-match=net
    {% endif %}
  when: offpath_written | length + offpath_removed | length > 0
  changed_when: true

# A role's image serves many machines, and k3s tells them apart by this. A stock one has its own.
- name: Set the host name
  ansible.builtin.shell: >-
    for file in {{ offpath_hostname_files | join(' ') }};
    do echo {{ inventory_hostname | quote }} >"$file" || exit; done
  when: offpath_hostname_files | length > 0
  changed_when: true

- name: Reserve hugepages
  when: offpath_hugepages > 0
  vars:
    machine_pages: /sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages
  block:
    # The kernel gives as many as it can find, and says nothing of the rest.
    - name: Reserve hugepages now
      ansible.builtin.shell: echo {{ offpath_hugepages }} >{{ machine_pages }} && cat {{ machine_pages }}
      register: machine_hugepages
      changed_when: true

    - name: Check the hugepages
      ansible.builtin.fail:
        msg: >-
          {{ inventory_hostname }} has room for only {{ machine_hugepages.stdout }} of its
          {{ offpath_hugepages }} hugepages; reboot it, or lower `hugepages`
      when: machine_hugepages.stdout | int < offpath_hugepages
