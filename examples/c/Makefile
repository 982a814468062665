# OFFPATH is the checkout, after ./offpath has built it.
OFFPATH ?= ../..
LIBRARY := $(abspath $(OFFPATH))/target/release

CFLAGS ?= -O2 -std=c11 -Wall -Wextra

wordcount: wordcount.c $(OFFPATH)/stack/ffi/include/offpath.h
	$(CC) $(CFLAGS) -I"$(OFFPATH)/stack/ffi/include" -o $@ $< \
		-L"$(LIBRARY)" -Wl,-rpath,"$(LIBRARY)" -loffpath
