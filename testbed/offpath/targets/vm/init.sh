#!/busybox/sh
# shellcheck shell=dash
# A guest's first process. It sets the guest up, starts its services and then runs what the testbed
# sends down the control port.
set -eu
export PATH=/usr/sbin:/usr/bin:/busybox HOME=/root
trap 'poweroff -f' EXIT

/busybox/busybox mkdir -p /dev /etc /proc /root /sys /tmp /usr
/busybox/busybox mount -t proc proc /proc
/busybox/busybox --install -s /busybox
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t devtmpfs devtmpfs /dev
mkdir /dev/shm /dev/windows
chmod 1777 /dev/shm /tmp
for module in /modules/*; do insmod "$module"; done
rm -r /modules

# share TAG FOLDER OPTIONS
share() {
  mkdir -p "$2"
  mount -t 9p -o "trans=virtio,version=9p2000.L,msize=262144,$3" "$1" "$2"
}

# network DEVICE NAME ADDRESS MTU
network() {
  ip link set "$1" name "$2"
  ip address add "$3" dev "$2"
  ip link set "$2" mtu "$4" up
}

# Links /dev/windows/N to the device whose UUID ends in N, as the kernel's numbers vary.
name_windows() {
  local device uuid
  until [ "$(find /dev -maxdepth 1 -name 'dax*' | wc -l)" -eq "$1" ]; do sleep 0.1; done
  for device in /sys/bus/dax/devices/*; do
    read -r uuid <"$device/../uuid"
    ln -s "/dev/${device##*/}" "/dev/windows/$((0x${uuid##*-}))"
  done
}

share image /image ro,cache=loose
share guest /run/guest cache=none
for folder in bin lib lib64 sbin share; do ln -s "/image/usr/$folder" /usr; done
ln -s usr/bin usr/lib usr/lib64 usr/sbin /
ln -s /image/etc/libibverbs.d /etc
printf '%s\n' root:x:0:0::/root:/busybox/sh nobody:x:65534:65534::/:/busybox/false >/etc/passwd
printf '%s\n' root:x:0: nogroup:x:65534: >/etc/group
echo '127.0.0.1 localhost' >/etc/hosts
# DPDK loads no driver from under a folder that all may write.
chmod 755 /
mkdir -p /var && ln -s /run /var/run
ip link set lo up
# shellcheck source=/dev/null
. /run/guest/setup

# After a reboot, a service starts again, and any other job counts as killed.
for job in /run/guest/jobs/*; do
  if [ -e "$job/service" ]; then
    rm -f "$job/pid" "$job/status"
    /launch "$job"
  elif [ -e "$job/pid" ] && [ ! -e "$job/status" ]; then
    echo 137 >"$job/status"
  fi
done

set -- /dev/vport*
exec 3<>"$1"
while true; do
  sh <&3 >&3 2>&3 3>&- || true
  sleep 0.1
done
