#!/bin/sh
# What a machine is and has, as lines of `key value`. It runs as root, and changes nothing.
PATH=$PATH:/usr/sbin:/sbin
has() { command -v "$1" >/dev/null; }
each() { while read -r value; do echo "$1 $value"; done; }
flag() {
  key=$1
  shift
  if "$@" >/dev/null 2>&1; then echo "$key yes"; fi
}

echo "architecture $(uname -m)"
echo "hostname $(uname -n)"
echo "machine $(cat /etc/offpath/machine 2>/dev/null)"
echo "flavour $(cat /etc/offpath/flavour 2>/dev/null)"
echo "virtualisation $(systemd-detect-virt --vm 2>/dev/null)"
echo "hugepages $(cat /proc/sys/vm/nr_hugepages 2>/dev/null)"
echo "app_digest $(cat /var/lib/offpath/app/.digest 2>/dev/null)"
echo "digest $(cat /var/lib/offpath/app/.started 2>/dev/null)"
flag python has python3
flag apt has apt-get
flag offpathd has offpathd
flag systemd test -d /run/systemd/system
flag networkd systemctl is-active systemd-networkd.service
flag running systemctl is-active offpath.service
flag gateway grep -qsx offpath-gateway /proc/[0-9]*/comm
flag built_in test -L /etc/offpath/machine
ip -oneline address show | while read -r _ name _ address _; do echo "address $address $name"; done
for file in /etc/systemd/network/10-offpath-* /etc/sysctl.d/90-offpath-* /var/lib/offpath/app; do
  if [ -e "$file" ]; then echo "found ${file##*/}"; fi
done
# An RDMA device with a parent on some bus is a NIC. Soft-RoCE and Soft-iWARP have none.
for driver in /sys/class/infiniband/*/device/driver; do
  if [ -e "$driver" ]; then echo "rnic $(basename "${driver%/device/driver}")"; fi
done
if has dpkg-query; then
  # shellcheck disable=SC2016
  dpkg-query --show --showformat '${db:Status-Status} ${Package}\n' | sed -n 's/^installed //p' | each package
fi
