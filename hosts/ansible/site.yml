---
# What `offpath deploy` plays. It has worked out what must change on each machine, and gives that as
# the variables that begin with `offpath_`: see testbed/offpath/provision/deploy/changes.py.
- name: Provision a cluster
  hosts: all
  gather_facts: false
  become: "{{ ansible_user != 'root' }}"
  roles:
    - role: software
    - role: machine
    - role: network
    - role: secrets
      when: offpath_secrets | length > 0
    - role: drain
    - role: app
    - role: service
      when: offpath_start_digest != ''
