/* A flat image for the start of a tenant's L2 segment. src/kernel.rs reads the header. */
ENTRY(kernel)
EXTERN(setup)
SECTIONS {
    . = 0x20000000;
    .text : {
        LONG(0x314b504f) LONG(kernel) LONG(setup) LONG(__code_end) LONG(__image_end)
        *(.text .text.*)
        __code_end = .;
    }
    .data : { *(.rodata .rodata.* .srodata .srodata.* .data .data.* .sdata .sdata.*) }
    .bss : { *(.sbss .sbss.* .bss .bss.* COMMON) }
    __image_end = ALIGN(8);
    /DISCARD/ : { *(.eh_frame .comment .riscv.attributes) }
}
