/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The way into Rust, and the ways out of a panic and of a loop. */

#include <linux/cfi_types.h>
#include <linux/errno.h>
#include <linux/linkage.h>
#include <linux/objtool.h>
#include <asm/nospec-branch.h>
#include <asm/unwind_hints.h>

	.text

/*
 * long wappa_enter(function, argument, frame)
 *
 * Calls function(argument) on a stack aligned to the 16 bytes that Rust expects, and notes in the
 * frame where that call's return address lies.
 */
SYM_FUNC_START(wappa_enter)
	push	%rbp
	mov	%rsp, %rbp
	push	%rbx
	push	%r12
	push	%r13
	push	%r14
	push	%r15
	and	$-16, %rsp
	lea	-8(%rsp), %rax
	mov	%rax, (%rdx)
	mov	%rbp, 8(%rdx)
	mov	%rdi, %rax
	mov	%rsi, %rdi
	CALL_NOSPEC rax
	lea	-40(%rbp), %rsp
	pop	%r15
	pop	%r14
	pop	%r13
	pop	%r12
	pop	%rbx
	pop	%rbp
	RET
SYM_FUNC_END(wappa_enter)

/*
 * Makes that call return -EIO. Only Rust calls this, and C never calls back into Rust except
 * through wappa_enter(), so every frame that it skips is Rust's.
 */
SYM_TYPED_FUNC_START(wappa_escape)
	call	wappa_landing
	mov	8(%rax), %rbp
	mov	(%rax), %rsp
	UNWIND_HINT_FUNC
	mov	$-EIO, %rax
	RET
SYM_FUNC_END(wappa_escape)

/*
 * An interrupt returns here in place of any instruction of Rust's. This calls wappa_check_loop(), and
 * goes on at that instruction with every register as it was. Rust's code uses no vector registers,
 * and nothing below the stack pointer.
 */
SYM_CODE_START(wappa_detour)
	UNWIND_HINT_END_OF_STACK
	ANNOTATE_NOENDBR
	push	$0			/* becomes the return address */
	UNWIND_HINT_FUNC
	pushfq
	.irp register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11
	push	%\register
	.endr
	lea	80(%rsp), %rdi
	call	wappa_check_loop
	.irp register, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax
	pop	%\register
	.endr
	popfq
	/* A return thunk may change the flags. */
	ANNOTATE_UNRET_SAFE
	ret
	int3
SYM_CODE_END(wappa_detour)
