# Builds liboffpath_dpdk.so against the DPDK that pkg-config knows, or one unpacked into DPDK_ROOT.
OUT ?= .
CFLAGS ?= -O3 -Wall -Wextra
PKG_CONFIG ?= pkg-config

ifdef DPDK_ROOT
TRIPLE := $(shell $(CC) -print-multiarch)
LIBDIR := $(DPDK_ROOT)/usr/lib/$(TRIPLE)
DPDK_CFLAGS := -idirafter $(DPDK_ROOT)/usr/include -idirafter $(DPDK_ROOT)/usr/include/$(TRIPLE) \
	$(shell $(PKG_CONFIG) --define-variable=prefix=$(DPDK_ROOT)/usr --maximum-traverse-depth=2 \
		--cflags $(LIBDIR)/pkgconfig/libdpdk-libs.pc)
else
LIBDIR := $(shell $(PKG_CONFIG) --variable=libdir libdpdk)
DPDK_CFLAGS := $(shell $(PKG_CONFIG) --cflags libdpdk)
endif

# Where DPDK is when the library runs.
RPATH ?= $(LIBDIR)
FLAGS := -std=gnu11 -D_GNU_SOURCE -DALLOW_EXPERIMENTAL_API $(patsubst -I%,-isystem%,$(DPDK_CFLAGS))
# All that the software drivers need is loaded with this library, whose RPATH then finds it.
LIBRARIES := eal ethdev mbuf mempool mempool_ring hash bus_vdev bus_pci

$(OUT)/liboffpath_dpdk.so: shim.c
	mkdir -p $(OUT)
	$(CC) $(CFLAGS) $(FLAGS) -shared -fPIC -pthread -o $@ $< -L$(LIBDIR) \
		-Wl,--disable-new-dtags,-rpath,$(RPATH),-rpath-link,$(LIBDIR),--no-as-needed $(LIBRARIES:%=-lrte_%) -ldl
	printf '%s\n' $(FLAGS) >$(OUT)/compile_flags.txt
