/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The way into a policy, and the way out of a failed call. */

#include <linux/cfi_types.h>
#include <linux/errno.h>
#include <linux/linkage.h>
#include <asm/nospec-branch.h>
#include <asm/unwind_hints.h>

	.text

/*
 * long wappa_sched_enter(request, function, frame)
 *
 * Calls function(request) on the frame's stack, and notes in the frame how to get back.
 */
SYM_FUNC_START(wappa_sched_enter)
	push	%rbp
	mov	%rsp, %rbp
	push	%rbx
	push	%r12
	push	%r13
	push	%r14
	push	%r15
	mov	%rbp, 8(%rdx)
	mov	(%rdx), %rsp
	CALL_NOSPEC rsi
	lea	-40(%rbp), %rsp
	pop	%r15
	pop	%r14
	pop	%r13
	pop	%r12
	pop	%rbx
	pop	%rbp
	RET
SYM_FUNC_END(wappa_sched_enter)

/*
 * Makes that call return -EIO. Only Rust calls this, and no service calls back into Rust, so every
 * frame that it skips is Rust's.
 */
SYM_TYPED_FUNC_START(wappa_sched_escape)
	call	wappa_sched_landing
	mov	8(%rax), %rbp
	mov	(%rax), %rax
	lea	-8(%rax), %rsp
	UNWIND_HINT_FUNC
	mov	$-EIO, %rax
	RET
SYM_FUNC_END(wappa_sched_escape)
