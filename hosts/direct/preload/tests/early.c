/*
 * A shared library whose constructor uses files, and whose atfork handler makes each fork wait for
 * a lock.
 */
#include "case.h"

/* A thread may hold it around file calls, and each fork waits for it. */
pthread_mutex_t held_across_forks = PTHREAD_MUTEX_INITIALIZER;

static void lock(void)
{
	pthread_mutex_lock(&held_across_forks);
}

static void unlock(void)
{
	pthread_mutex_unlock(&held_across_forks);
}

__attribute__((constructor)) static void before_main(void)
{
	struct stat st;
	int fd = open("/dev/null", O_RDONLY);

	if (fd < 0 || fstat(fd, &st) != 0 || close(fd) != 0 || stat(".", &st) != 0)
		abort();
	umask(002);
	pthread_atfork(lock, unlock, unlock);
}
