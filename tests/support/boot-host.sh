#!/bin/sh
# Usage: boot-host.sh SYSTEM FOLDER NAME
#
# As the first process of new namespaces, boots systemd from an overlay on SYSTEM. Whatever it writes
# stays in memory, and the kernel's own settings are out of its reach. FOLDER/files is copied over it.
set -eu
system=$1 folder=$2
root=$folder/memory/root

mkdir -p "$folder/memory"
mount -t tmpfs -o mode=755 tmpfs "$folder/memory"
mkdir "$root" "$root.upper" "$root.work"
mount -t overlay -o "lowerdir=$system,upperdir=$root.upper,workdir=$root.work" overlay "$root"
echo "$3" >"$root/etc/hostname"
echo "127.0.1.1 $3" >>"$root/etc/hosts"
cp -r --preserve=mode "$folder/files/." "$root"

mount -t tmpfs -o mode=755 tmpfs "$root/dev"
for device in full null random tty urandom zero; do cp -a "/dev/$device" "$root/dev"; done
mkdir "$root/dev/pts"
mount -t devpts -o newinstance,ptmxmode=666 devpts "$root/dev/pts"
ln -s pts/ptmx "$root/dev/ptmx"
# Where a test's memfds can be opened.
mkdir "$root/outside"
mount --bind -o ro /proc "$root/outside"
mount -t proc proc "$root/proc"
mount --bind -o ro "$root/proc/sys" "$root/proc/sys"
mount --bind "$root/proc/sys/kernel/hostname" "$root/proc/sys/kernel/hostname"
mount -o remount,bind,rw "$root/proc/sys/kernel/hostname"
mount -t sysfs -o ro sysfs "$root/sys"
echo 0 >"$root.hugepages"
mount --bind "$root.hugepages" "$root/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages"
# Classes of devices that this kernel lacks, beside its own network interfaces.
if [ -d "$root/classes" ]; then
  mkdir "$root/classes/net"
  mount --bind "$root/sys/class/net" "$root/classes/net"
  mount --rbind "$root/classes" "$root/sys/class"
fi
mount -t cgroup2 cgroup2 "$root/sys/fs/cgroup"

cd "$root"
pivot_root . mnt
umount -l /mnt
# systemd leaves this to whoever starts a container, and needs it to hand out credentials.
mount --make-rshared /
ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
exec env -i container=offpath setpriv \
  --bounding-set -sys_module,-sys_time,-sys_rawio,-syslog,-audit_control,-audit_read \
  /lib/systemd/systemd --unit=multi-user.target
