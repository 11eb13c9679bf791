/* Threads and signals. */
#include "case.h"

#include <setjmp.h>
#include <stdatomic.h>
#include <sys/file.h>
#include <sys/time.h>

enum { THREADS = 4, RECORDS = 1000, SIGNALS = 300 };

extern pthread_mutex_t held_across_forks;

static int shared_fd;
static atomic_int count;

static void run_threads(void *(*work)(void *), void (*meanwhile)(void))
{
	pthread_t threads[THREADS];

	for (long n = 0; n < THREADS; n++)
		MUST(pthread_create(&threads[n], NULL, work, (void *)n) == 0);
	meanwhile();
	for (long n = 0; n < THREADS; n++)
		MUST(pthread_join(threads[n], NULL) == 0);
}

static void *write_records(void *number)
{
	for (int n = 0; n < RECORDS; n++, count++)
		MUST(write(shared_fd, &number, sizeof(number)) == sizeof(number));
	return NULL;
}

static void promote_half_way(void)
{
	while (count < THREADS * RECORDS / 2)
		sched_yield();
	MUST(flock(shared_fd, LOCK_SH) == 0);
}

CASE(threads_share_an_offset)
{
	long number, seen[THREADS] = {};

	shared_fd = fresh("f", "");
	run_threads(write_records, promote_half_way);
	for (FILE *file = fopen("f", "r"); fread(&number, sizeof(number), 1, file);)
		seen[number]++;
	for (number = 0; number < THREADS; number++)
		SHOW(seen[number]);
}

/* Makes, checks and removes a file. */
static void churn(const char *name)
{
	char text[32] = "";
	int fd = open(name, O_RDWR | O_CREAT | O_TRUNC, 0644);

	put(fd, name);
	MUST(pread(fd, text, sizeof(text) - 1, 0) >= 0 && !strcmp(text, name));
	MUST(close(fd) == 0 && unlink(name) == 0);
}

static void *churn_until_told(void *number)
{
	char name[] = { 'a' + (long)number, 0 };

	while (!count) {
		churn(name);
		if (number == 0) {
			pthread_mutex_lock(&held_across_forks);
			churn(name);
			pthread_mutex_unlock(&held_across_forks);
		}
	}
	return NULL;
}

static void fork_often(void)
{
	for (int n = 0; n < 20; n++)
		IN_CHILD(close(fresh("child", "")), MUST(unlink("child") == 0));
	count = 1;
}

CASE(forking_among_threads)
{
	run_threads(churn_until_told, fork_often);
	SHOW(access("a", F_OK));
}

static void note_clean_up(void *text)
{
	puts(text);
}

static void *write_for_ever(void *unused)
{
	pthread_cleanup_push(note_clean_up, "cleaned up");
	for (;; count++)
		MUST(pwrite(shared_fd, "x", 1, 0) == 1);
	pthread_cleanup_pop(0);
	return unused;
}

CASE(cancellation)
{
	pthread_t thread;
	void *result;

	shared_fd = fresh("f", "");
	MUST(pthread_create(&thread, NULL, write_for_ever, NULL) == 0);
	while (count < 100)
		sched_yield();
	MUST(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0);
	SHOW(result == PTHREAD_CANCELED);
	MUST_BE_DIRECT(shared_fd);
	SHOW(close(shared_fd));
}

static void alarm_soon(void)
{
	MUST(setitimer(ITIMER_REAL, &(struct itimerval){ .it_value = { 0, 100 } }, NULL) == 0);
}

static void use_files(int signal, siginfo_t *info, void *context)
{
	int saved = errno;

	MUST(signal == SIGALRM && info->si_code == SI_KERNEL && context);
	put(shared_fd, "h");
	churn("handler");
	if (++count < SIGNALS)
		alarm_soon();
	errno = saved;
}

CASE(handlers_use_files)
{
	struct sigaction action = { .sa_sigaction = use_files, .sa_flags = SA_SIGINFO | SA_RESTART }, old;
	long written = 0;

	shared_fd = fresh("f", "");
	SHOW(sigaction(SIGALRM, &action, NULL));
	for (alarm_soon(); count < SIGNALS; written++)
		put(shared_fd, "m"), churn("main"), free(strdup("malloc is interrupted too"));
	SHOW(lseek(shared_fd, 0, SEEK_END) - written);
	MUST_BE_DIRECT(shared_fd);
	SHOW(sigaction(SIGALRM, NULL, &old));
	SHOW(old.sa_sigaction == use_files);
	SHOW(old.sa_flags & (SA_SIGINFO | SA_RESTART));
	SHOW(signal(SIGALRM, exit) == (sighandler_t)(void *)use_files);
	SHOW(signal(SIGALRM, SIG_DFL) == exit);
	SHOW(sigaction(SIGKILL, &action, NULL));
}

static sigjmp_buf restart;

static void jump_away(int signal)
{
	siglongjmp(restart, signal);
}

/* System V's handlers run once, and leave their signal unblocked. */
CASE(handlers_never_return)
{
	sigset_t blocked;

	shared_fd = fresh("f", "");
	sigsetjmp(restart, 0);
	if (count++ < SIGNALS) {
		MUST(sysv_signal(SIGALRM, jump_away) == SIG_DFL);
		for (alarm_soon();;)
			MUST(lseek(shared_fd, 0, SEEK_SET) == 0 && write(shared_fd, "x", 1) == 1);
	}
	MUST_BE_DIRECT(shared_fd);
	SHOW(sigprocmask(SIG_BLOCK, NULL, &blocked) ?: sigismember(&blocked, SIGALRM));
	SHOW(close(shared_fd));
}
