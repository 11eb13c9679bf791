/*
 * A system call preserves the same state as without the library, both when it traps and after its
 * site is rewritten.
 */
#include "case.h"

#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <ucontext.h>

/* More than it takes to have a site rewritten. */
enum { HOT = 100 };

CASE(raw_calls)
{
	int a = fresh("a", ""), b = fresh("b", ""), made = raw(SYS_creat, (long)"made", 0644, 0, 0, 0);

	MUST_BE_DIRECT(made);
	SHOW(raw(SYS_write, a, (long)"A", 1, 0, 0));
	SHOW(raw(SYS_dup2, made, b, 0, 0, 0));
	put(b, "B");
	SHOW(raw(SYS_close, a, 0, 0, 0, 0));
	show_read(open("/dev/zero", O_RDONLY), 1);
	SHOW(mkdir("d", 0755) | raw(SYS_chdir, (long)"d", 0, 0, 0, 0));
	close(fresh("a", "inner"));
	show_file("../a");
	show_file("../b");
	show_file("../made");
}

/* Writes 5,000 bytes with the carry and overflow flags set, and sees whether anything else changes. */
static bool keeps_everything(int fd)
{
	static char data[5000];
	static const unsigned char pattern[32] = "abcdefghijklmnopqrstuvwxyz012345";
	unsigned char vectors[16][32];
	register long r10 __asm__("r10") = 0, r8 __asm__("r8") = 8, r9 __asm__("r9") = 9;
	long rax = SYS_pwrite64, rdi = fd, rsi = (long)data, rdx = sizeof(data), red_zone;
	bool carry, overflow;

	__asm__ volatile(".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n vmovdqu (%[in]), %%ymm\\n\n .endr\n"
			 "sub $128, %%rsp; movq $77, -8(%%rsp)\n"
			 "mov $0x80, %%cl; add %%cl, %%cl\n"
			 "syscall\n"
			 /*
			  * A no-op whose bytes, read as a jump's displacement, lead to unmapped
			  * addresses, so the site can be rewritten.
			  */
			 ".byte 0x0f, 0x1f, 0x40, 0xe0\n"
			 "mov -8(%%rsp), %%rcx; lea 128(%%rsp), %%rsp\n"
			 "setc %[carry]; seto %[overflow]\n"
			 ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n vmovdqu %%ymm\\n, 32*\\n(%[out])\n .endr\n"
			 "vzeroupper"
			 : "+a"(rax), "+D"(rdi), "+S"(rsi), "+d"(rdx), "+r"(r10), "+r"(r8), "+r"(r9), "=&c"(red_zone),
			   [carry] "=m"(carry), [overflow] "=m"(overflow)
			 : [in] "r"(pattern), [out] "r"(vectors)
			 : "r11", "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",
			   "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
	for (int n = 0; n < 16; n++)
		MUST(!memcmp(vectors[n], pattern, sizeof(pattern)));
	return rax == sizeof(data) && rdi == fd && rsi == (long)data && rdx == sizeof(data) && r10 == 0 && r8 == 8 &&
	       r9 == 9 && red_zone == 77 && carry && overflow;
}

static atomic_int signals;

static void count_signal(int signal)
{
	signals += raw(SYS_getppid, signal, 1, 2, 3, 4) > 0;
}

static void interrupt_every(long microseconds)
{
	MUST(setitimer(ITIMER_REAL, &(struct itimerval){ { 0, microseconds }, { 0, microseconds } }, NULL) == 0);
}

CASE(registers_survive_calls_and_signals)
{
	int fd = fresh("f", ""), null = open("/dev/null", O_WRONLY);

	signal(SIGALRM, count_signal);
	interrupt_every(97);
	while (__builtin_cpu_supports("avx") && signals < 5000) {
		MUST(keeps_everything(fd));
		for (int n = 0; n < HOT; n++)
			MUST(keeps_everything(null));
	}
	interrupt_every(0);
	MUST_BE_DIRECT(fd);
}

static void check_place(int signal, siginfo_t *info, void *context)
{
	Dl_info object;

	(void)signal, (void)info;
	MUST(dladdr((void *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP], &object));
	MUST(!strstr(object.dli_fname, "wappa_preload"));
	signals++;
}

/*
 * Profilers, garbage collectors and libc's cancellation depend on where a signal interrupts a
 * thread.
 */
CASE(handlers_find_the_thread_in_its_own_code)
{
	int fd = fresh("f", "");
	sigset_t all, old;

	sigfillset(&all);
	sigaction(SIGALRM, &(struct sigaction){ .sa_sigaction = check_place, .sa_flags = SA_SIGINFO }, NULL);
	interrupt_every(53);
	while (signals < 10000) {
		MUST(lseek(fd, 0, SEEK_SET) == 0 && getppid() > 0);
		MUST(sigprocmask(SIG_BLOCK, &all, &old) == 0 && sigprocmask(SIG_SETMASK, &old, NULL) == 0);
		MUST(!sigismember(&old, SIGALRM) && !sigismember(&old, SIGSYS));
	}
	SHOW(pause());
	interrupt_every(0);
}

static void *read_for_ever(void *fd)
{
	char byte;

	while (read((long)fd, &byte, 1) == 1)
		signals++;
	return NULL;
}

CASE(cancelling_a_blocked_call)
{
	int ends[2];
	pthread_t thread;
	void *result;

	MUST(close(fresh("f", "")) == 0 && pipe(ends) == 0);
	for (int round = 0; round < HOT; round++) {
		MUST(pthread_create(&thread, NULL, read_for_ever, (void *)(long)ends[0]) == 0);
		put(ends[1], "x");
		while (signals == round)
			sched_yield();
		usleep(round);
		MUST(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED);
	}
}

static void say(int signal)
{
	printf("signal %d\n", signal);
}

static void *blocks_sigsys(void *unused)
{
	sigset_t mask;

	(void)unused;
	MUST(pthread_sigmask(SIG_BLOCK, NULL, &mask) == 0);
	return (void *)(long)sigismember(&mask, SIGSYS);
}

CASE(sigsys_stays_the_programs)
{
	sigset_t all;
	pthread_t thread;
	void *inherited;

	SHOW(signal(SIGSYS, say) == SIG_DFL);
	SHOW(signal(SIGSEGV, SIG_DFL) == SIG_DFL);
	SHOW(sigfillset(&all) | sigprocmask(SIG_SETMASK, &all, NULL));
	close(fresh("f", ""));
	MUST(pthread_create(&thread, NULL, blocks_sigsys, NULL) == 0 && pthread_join(thread, &inherited) == 0);
	SHOW(inherited);
	IN_CHILD(SHOW(blocks_sigsys(NULL)), execlp("env", "env", "--list-signal-handling", "true", NULL));
	SHOW(raise(SIGSYS));
	SHOW(sigprocmask(SIG_UNBLOCK, &all, NULL));
	SHOW(signal(SIGSYS, SIG_DFL) == say);
	show_file("f");
}

static int fatal_signal(void (*work)(void))
{
	int status;

	if (fork() == 0)
		close(creat("child", 0644)), work(), _exit(0);
	return wait(&status) > 0 ? status & 0x7f : -1;
}

static void store_to_nowhere(void)
{
	*(volatile int *)(long)getpid() = 0;
}

static void raise_sigbus(void)
{
	raise(SIGBUS);
}

static void raise_sigsys(void)
{
	raise(SIGSYS);
}

CASE(bad_pointers)
{
	char *pages = mmap(NULL, 8192, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *gone = pages + 4096;

	SHOW(munmap(gone, 4096));
	SHOW(pread(fresh("1", "text"), pages, 4, 0));
	SHOW(write(fresh("2", ""), gone, 4));
	SHOW(readv(fresh("3", ""), (struct iovec *)gone, 1));
	SHOW(stat("1", (struct stat *)pages));
	SHOW(open(gone, O_RDONLY));
	SHOW(syscall(SYS_getdents64, open(".", O_DIRECTORY), pages, 4096));
	show_file("2");
	SHOW(fatal_signal(store_to_nowhere));
	SHOW(fatal_signal(raise_sigbus));
	SHOW(fatal_signal(raise_sigsys));
}

static int on_stack_fd;

static void write_on_signal_stack(int signal)
{
	volatile char canary[256];

	for (size_t at = 0; at < sizeof(canary); at++)
		canary[at] = signal;
	for (int n = 0; n < HOT; n++)
		MUST(pwrite(on_stack_fd, "x", 1, 0) == 1);
	for (size_t at = 0; at < sizeof(canary); at++)
		MUST(canary[at] == signal);
}

CASE(signal_stacks)
{
	static char large[1 << 16], small[1 << 14];

	on_stack_fd = fresh("f", "");
	sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = write_on_signal_stack, .sa_flags = SA_ONSTACK }, NULL);
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = count_signal, .sa_flags = SA_ONSTACK }, NULL);
	SHOW(sigaltstack(&(stack_t){ large, 0, sizeof(large) }, NULL));
	for (interrupt_every(97); signals < 1000;)
		raise(SIGUSR1);
	interrupt_every(0);
	MUST_BE_DIRECT(on_stack_fd);
	SHOW(sigaltstack(&(stack_t){ small, 0, sizeof(small) }, NULL));
	SHOW(raise(SIGUSR1));
}

static int write_from_clone(void *fd)
{
	return raw(SYS_write, (long)fd, (long)" clone", 6, 0, 0) != 6;
}

CASE(a_thread_that_libc_does_not_know)
{
	static char stack[1 << 14];
	long fd = fresh("f", "parent");

	await(clone(write_from_clone, stack + sizeof(stack), CLONE_VM | CLONE_FILES | SIGCHLD, (void *)fd));
	put(fd, " parent");
	show_file("f");
}

CASE(code_that_is_made_at_run_time)
{
	/* mov eax, SYS_write; syscall; ret */
	static const char code[] = "\xb8\x01\x00\x00\x00\x0f\x05\xc3";
	enum { COPIES = 2000 };
	char *page = mmap(NULL, COPIES * 8, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int fd = fresh("f", "");

	/* That is more sites than the library has room for. */
	for (int n = 0; n < COPIES; n++) {
		MUST(((long (*)(int, const char *, size_t))memcpy(page + 8 * n, code, 8))(fd, "x", 1) == 1);
		if (n == HOT)
			MUST_BE_DIRECT(fd);
	}
	SHOW(lseek(fd, 0, SEEK_CUR));
}

static void block_all_and_call(int signal)
{
	sigset_t all;

	sigfillset(&all);
	sigprocmask(SIG_BLOCK, &all, NULL);
	signals += raw(SYS_getppid, signal, 0, 0, 0, 0) > 0;
}

CASE(signals_that_wait_for_vfork)
{
	close(fresh("f", ""));
	signal(SIGUSR1, block_all_and_call), signal(SIGUSR2, block_all_and_call);
	pid_t child = vfork();

	if (child == 0)
		_exit(kill(getppid(), SIGUSR1) | kill(getppid(), SIGUSR2));
	await(child);
	SHOW(signals);
}

static void say_value(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)context;
	printf("value %d\n", info->si_int);
}

CASE(queued_signals_keep_their_order)
{
	sigset_t all;

	close(fresh("f", ""));
	sigaction(SIGRTMIN, &(struct sigaction){ .sa_sigaction = say_value, .sa_flags = SA_SIGINFO }, NULL);
	SHOW(sigfillset(&all) | sigprocmask(SIG_BLOCK, &all, NULL));
	for (int n = 1; n <= 3; n++)
		pthread_sigqueue(pthread_self(), SIGRTMIN, (union sigval){ n });
	SHOW(raw(SYS_rt_sigprocmask, -1, 1 << 20, 0, 8, 0));
	SHOW(sigprocmask(SIG_UNBLOCK, &all, NULL));
}

static atomic_bool has_finished;

static void *raise_until_told(void *unused)
{
	while (!has_finished)
		raise(SIGUSR1);
	return unused;
}

CASE(changing_an_action_beside_its_signal)
{
	pthread_t thread;

	close(fresh("f", ""));
	signal(SIGUSR1, SIG_IGN);
	MUST(pthread_create(&thread, NULL, raise_until_told, NULL) == 0);
	for (int n = 0; n < 50000; n++)
		MUST(signal(SIGUSR1, count_signal) == SIG_IGN && signal(SIGUSR1, SIG_IGN) == count_signal);
	has_finished = true;
	MUST(pthread_join(thread, NULL) == 0);
}
