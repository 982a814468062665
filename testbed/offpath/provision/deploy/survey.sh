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
echo "clock $(date +%s)"
# By size, as the default is 512 MiB where pages have 64 KiB.
echo "hugepages $(cat /sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages 2>/dev/null)"
echo "app_digest $(cat /var/lib/offpath/app/.digest 2>/dev/null)"
echo "digest $(cat /var/lib/offpath/app/.started 2>/dev/null)"
flag python has python3
python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null | each python_version
flag apt has apt-get
flag offpathd has offpathd
flag systemd test -d /run/systemd/system
flag networkd systemctl is-active systemd-networkd.service
flag running systemctl is-active offpath.service
flag gateway grep -qsx offpath-gateway /proc/[0-9]*/comm
flag built_in test -L /etc/offpath/machine
ip -oneline address show | while read -r _ name _ address _; do echo "address $address $name"; done
flag k3s systemctl cat k3s.service
flag app test -e /var/lib/offpath/app
flag unpacked tar --compare --file /var/cache/offpath-files.tar --directory /
# The files that `offpath deploy` writes, or that an earlier release wrote.
for file in /etc/offpath/* /etc/offpath/secrets/* /var/cache/offpath-files.tar \
  /etc/systemd/network/*-offpath-* /etc/systemd/system/offpath.service.d/root.conf \
  /etc/sysctl.d/90-offpath-* /etc/tmpfiles.d/offpath-* /etc/udev/rules.d/*-offpath-*; do
  if [ -f "$file" ]; then set -- "$@" "$file"; fi
done
if [ $# -gt 0 ]; then
  sha256sum "$@" | each digest_of
  stat --dereference --format '%a:%u %n' "$@" | each mode_of
fi
# The fabric's RDMA device is a NIC if it has a parent on some bus. Soft-RoCE has none.
interface=$(ip -oneline address show to "${OFFPATH_RDMA_ADDRESS:-127.0.0.1}" | { read -r _ name _ && echo "$name"; })
for device in /sys/class/infiniband/*; do
  if [ -n "$interface" ] && [ -e "$device/device/driver" ]; then
    if [ -e "$device/device/net/$interface" ] || grep -qsxF "$interface" "$device"/ports/*/gid_attrs/ndevs/*; then
      echo "rnic ${device##*/}"
    fi
  fi
done
if has dpkg-query; then
  # shellcheck disable=SC2016
  dpkg-query --show --showformat '${db:Status-Status} ${Package}\n' | sed -n 's/^installed //p' | each package
fi
