.macro function name
.globl \name
.hidden \name
.type \name, @function
\name:
.endm

# The functions for memory use no stack, so `recover` can have any of them return.
function wappa_may_fault

function memcpy
function memmove
function wappa_copy
    mov rax, rdi
    cmp rdx, 16
    jb .Lcopy_short
    movups xmm1, [rsi]
    movups xmm2, [rsi + rdx - 16]
    lea r8, [rdi + rdx - 16]
    sub rsi, rdi
    mov rcx, rsi
    neg rcx
    cmp rcx, rdx
    jb .Lcopy_downwards
    cmp rdx, 1024
    jae .Lcopy_long
2:  add rdi, 16
    cmp rdi, r8
    jae .Lcopy_ends
    movups xmm0, [rdi + rsi]
    movups [rdi], xmm0
    jmp 2b
.Lcopy_downwards:
    mov rdi, r8
2:  sub rdi, 16
    cmp rdi, rax
    jbe .Lcopy_ends
    movups xmm0, [rdi + rsi]
    movups [rdi], xmm0
    jmp 2b
.Lcopy_ends:
    movups [rax], xmm1
    movups [r8], xmm2
    ret
.Lcopy_long:
    add rsi, rdi
    mov rcx, rdx
    rep movsb
    ret
.Lcopy_short:
    cmp edx, 8
    jb 2f
    mov rcx, [rsi]
    mov rsi, [rsi + rdx - 8]
    mov [rdi], rcx
    mov [rdi + rdx - 8], rsi
    ret
2:  cmp edx, 4
    jb 2f
    mov ecx, [rsi]
    mov esi, [rsi + rdx - 4]
    mov [rdi], ecx
    mov [rdi + rdx - 4], esi
    ret
2:  test edx, edx
    jz 2f
    movzx ecx, byte ptr [rsi]
    movzx r8d, byte ptr [rsi + rdx - 1]
    mov r9d, edx
    shr r9d
    movzx esi, byte ptr [rsi + r9]
    mov [rdi], cl
    mov [rdi + r9], sil
    mov [rdi + rdx - 1], r8b
2:  ret

function memset
    mov r8, rdi
    mov eax, esi
    mov rcx, rdx
    rep stosb
    mov rax, r8
    ret

function memcmp
function bcmp
    xor ecx, ecx
2:  lea rax, [rcx + 8]
    cmp rax, rdx
    ja 3f
    mov r8, [rdi + rcx]
    cmp r8, [rsi + rcx]
    jne 3f
    mov rcx, rax
    jmp 2b
3:  xor eax, eax
    cmp rcx, rdx
    je 4f
    movzx eax, byte ptr [rdi + rcx]
    movzx r8d, byte ptr [rsi + rcx]
    inc rcx
    sub eax, r8d
    jz 3b
4:  ret

# An aligned load never reaches into another page.
function strlen
function wappa_string_len
    mov rax, rdi
    mov ecx, edi
    and rax, -16
    and ecx, 15
    mov esi, -1
    shl esi, cl
2:  pxor xmm0, xmm0
    pcmpeqb xmm0, [rax]
    pmovmskb edx, xmm0
    add rax, 16
    and edx, esi
    mov esi, -1
    jz 2b
    bsf edx, edx
    lea rax, [rax + rdx - 16]
    sub rax, rdi
    ret

function wappa_probe
    add rsi, rdi
2:  movzx eax, byte ptr [rdi]
    or rdi, 4095
    inc rdi
    cmp rdi, rsi
    jb 2b

function wappa_after_fault
    ret

function __errno_location
    mov rax, fs:[0]
    add rax, [rip + wappa_thread@GOTTPOFF]
    add rax, {errno}
    ret

.macro system_call name, number
function \name
    mov eax, \number
    mov r10, rcx
    jmp .Lsystem_call
.endm

system_call close, {close}
system_call fcntl, {fcntl}
system_call mmap, {mmap}
system_call mremap, {mremap}
system_call munmap, {munmap}

function syscall
    mov rax, rdi
    mov rdi, rsi
    mov rsi, rdx
    mov rdx, rcx
    mov r10, r8
    mov r8, r9
    mov r9, [rsp + 8]
.Lsystem_call:
    syscall
    cmp rax, -4095
    jb 2f
    neg eax
    mov rcx, [rip + wappa_thread@GOTTPOFF]
    mov fs:[rcx + {errno}], eax
    mov rax, -1
2:  ret
