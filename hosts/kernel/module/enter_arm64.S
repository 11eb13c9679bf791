/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The way into Rust, and the ways out of a panic and of a loop. enter_x86.S explains each. */

#include <linux/cfi_types.h>
#include <linux/errno.h>
#include <linux/linkage.h>
#include <asm/assembler.h>

#ifndef CONFIG_ARM64_4K_PAGES
#error "Wappa's kernel host needs pages of 4 KiB. FUSE works with any size."
#endif

	.text

/* x18 is the shadow call stack, which an escape has to cut back too. */
SYM_FUNC_START(wappa_enter)
	stp	x29, x30, [sp, #-96]!
	mov	x29, sp
	stp	x19, x20, [sp, #16]
	stp	x21, x22, [sp, #32]
	stp	x23, x24, [sp, #48]
	stp	x25, x26, [sp, #64]
	stp	x27, x28, [sp, #80]
	stp	x29, x18, [x2]
	mov	x2, x0
	mov	x0, x1
	blr	x2
.Lleave:
	ldp	x19, x20, [sp, #16]
	ldp	x21, x22, [sp, #32]
	ldp	x23, x24, [sp, #48]
	ldp	x25, x26, [sp, #64]
	ldp	x27, x28, [sp, #80]
	ldp	x29, x30, [sp], #96
	ret
SYM_FUNC_END(wappa_enter)

SYM_TYPED_FUNC_START(wappa_escape)
	bl	wappa_landing
	ldp	x29, x18, [x0]
	mov	sp, x29
	mov	x0, #-EIO
	b	.Lleave
SYM_FUNC_END(wappa_escape)

/* A branch back would need a register, and none is free. An exception return needs none. */
SYM_CODE_START(wappa_detour)
	hint	#38			/* bti jc: the interrupt may have followed an indirect branch */
	stp	x29, x30, [sp, #-176]!
	mov	x29, sp
	stp	x0, x1, [sp, #16]
	stp	x2, x3, [sp, #32]
	stp	x4, x5, [sp, #48]
	stp	x6, x7, [sp, #64]
	stp	x8, x9, [sp, #80]
	stp	x10, x11, [sp, #96]
	stp	x12, x13, [sp, #112]
	stp	x14, x15, [sp, #128]
	stp	x16, x17, [sp, #144]
	add	x0, sp, #160
	bl	wappa_check_loop
	ldp	x0, x1, [sp, #160]
	ldp	x2, x3, [sp, #32]
	ldp	x4, x5, [sp, #48]
	ldp	x6, x7, [sp, #64]
	ldp	x8, x9, [sp, #80]
	ldp	x10, x11, [sp, #96]
	ldp	x12, x13, [sp, #112]
	ldp	x14, x15, [sp, #128]
	ldp	x16, x17, [sp, #144]
	msr	daifset, #0xf		/* an interrupt would overwrite the next two registers */
	msr	elr_el1, x0
	msr	spsr_el1, x1
	ldp	x0, x1, [sp, #16]
	ldp	x29, x30, [sp], #176
	eret
	sb
SYM_CODE_END(wappa_detour)
