---
# What `offpath deploy` plays. It gives each machine the variables that begin with `offpath_`, and
# testbed/offpath/provision/deploy/provisioning.py says what they hold.
- name: Provision a cluster
  hosts: all
  gather_facts: false
  become: "{{ ansible_user != 'root' }}"
  force_handlers: true
  roles:
    - role: software
      when: offpath_files is not none
    - role: machine
    - role: network
    - role: secrets
    - role: drain
      when: offpath_is_running and offpath_has_gateway
    - role: app
      when: offpath_serves
    - role: service
      when: offpath_serves
