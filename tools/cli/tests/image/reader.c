/* Reads mnt/a until the library reads it from img, and checks that the program notices nothing. */
#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

static int file;
static atomic_int is_over;

/* Backwards, so that nothing is read ahead. */
static void read_often(void)
{
	char block[4096];

	for (int n = 500; n > 400; n -= 5)
		assert(pread(file, block, sizeof(block), n * sizeof(block)) == sizeof(block));
}

static void start(void)
{
	file = open("mnt/a", O_RDONLY);
	read_often();
	read_often();
}

static void lock(int image)
{
	assert(fcntl(image, F_SETLK, &(struct flock){ .l_type = F_RDLCK }) == 0);
}

static void check_lock(int image)
{
	struct flock probe = { .l_type = F_WRLCK };

	close(file);
	start();
	close(file);
	assert(fcntl(image, F_OFD_GETLK, &probe) == 0 && probe.l_type == F_RDLCK);
}

static void read_truncated(int signal)
{
	char block[4096];

	(void)signal;
	assert(truncate("img", 0) == 0);
	assert(pread(file, block, sizeof(block), 405 * sizeof(block)) == -1);
}

static void *duplicate(void *number)
{
	int fd = *(int *)number;

	while (!is_over) {
		assert(dup2(2, fd) == fd);
		assert(close(fd) == 0);
	}
	return NULL;
}

/* Each round opens the image anew, while only the other thread takes descriptors. */
static void race_with_dup2(void)
{
	static char part[128 << 10];

	for (int round = 0; round < 200; round++) {
		pthread_t other;
		int lowest;

		file = open("mnt/a", O_RDONLY);
		lowest = file + 1;
		is_over = 0;
		assert(pthread_create(&other, NULL, duplicate, &lowest) == 0);
		for (int n = 0; n < 10; n++)
			assert(pread(file, part, sizeof(part), 0) == sizeof(part));
		is_over = 1;
		pthread_join(other, NULL);
		close(file);
	}
}

int main(int count, char **words)
{
	const char *name = words[count - 1];
	struct sigaction action = { .sa_handler = read_truncated };

	sigaddset(&action.sa_mask, SIGBUS);
	if (!strcmp(name, "lock-first")) {
		assert(dup2(open("img", O_RDONLY), 20) == 20);
		lock(20);
		return execl(words[0], words[0], "locked", NULL);
	} else if (!strcmp(name, "locked")) {
		start();
		check_lock(20);
	} else if (!strcmp(name, "lock-later")) {
		int image = open("img", O_RDONLY);

		start();
		lock(image);
		check_lock(image);
	} else if (!strcmp(name, "dup2")) {
		race_with_dup2();
	} else if (!strcmp(name, "in-handler")) {
		sigaction(SIGUSR1, &action, NULL);
		start();
		raise(SIGUSR1);
	} else {
		start();
		if (!strcmp(name, "blocked"))
			sigprocmask(SIG_BLOCK, &action.sa_mask, NULL);
		else
			signal(SIGBUS, SIG_IGN);
		read_truncated(0);
	}
	return 0;
}
