#!/bin/sh
# Usage: boot.sh FOLDER NAME
#
# The first process of a node's namespaces. Whatever the node writes stays in memory, and the kernel's
# own settings are out of its kubelet's reach. FOLDER has its configuration.
set -eu
folder=$1
echo "$2" >/proc/sys/kernel/hostname
for directory in /run /var/lib /var/log; do mount -t tmpfs -o mode=755 tmpfs $directory; done
mkdir /run/etc /run/etc.work /run/settings
cp -r "$folder/etc/." /run/etc
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc.work overlay /etc

for setting in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
  kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
  [ -e /proc/sys/$setting ] || continue
  cat /proc/sys/$setting >"/run/settings/${setting##*/}"
  mount --bind "/run/settings/${setting##*/}" /proc/sys/$setting
done

# Mounted afresh, each hierarchy starts at the node's own cgroup.
grep ' /sys/fs/cgroup' /proc/mounts >/run/cgroups
umount --recursive --lazy /sys
mount -t sysfs sysfs /sys
while read -r _ place kind options _; do
  mkdir -p "$place"
  [ "$kind" != tmpfs ] || options=mode=755
  mount -t "$kind" -o "$options" "$kind" "$place"
done </run/cgroups
mount --make-rshared /

containerd --config "$folder/containerd.toml" &
wait $!
