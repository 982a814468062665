"""The Debian packages of the programs that HeteroPod's and λ-NIC's experiments measure."""

ON_A_DPU = ["curl", "haproxy", "nftables", "nodejs"]
ON_A_HOST = [*ON_A_DPU, "memcached", "python3-numpy", "redis-server"]
#: A stock system builds the lambda runtime's library for its own DPDK. A stock card's is DOCA's.
COMPILERS, DPDK = ["gcc", "libc6-dev", "make", "pkg-config"], ["libdpdk-dev"]
#: Those that would serve after a reboot. Each has a unit of its name.
SERVERS = ["haproxy", "memcached", "nginx", "redis-server"]
