// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * changing-buffers FILE ROUNDS: reads and writes a few blocks in every way at once, from buffers that
 * another thread keeps changing. The bytes are then arbitrary, but no call may fail.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { BLOCK = 4096, BLOCKS = 8, BYTES = BLOCK * BLOCKS };
enum way { DIRECT_WRITE, DIRECT_READ, READ_INTO_MAPPING, CACHED_WRITE, CACHED_READ, WRITE_BACK, WAYS };

static char buffer[BYTES] __attribute__((aligned(BLOCK)));
static int direct, cached, rounds;
static atomic_bool is_over;
static char *mapping;

static void *scribble(void *unused)
{
	for (unsigned int count = 0; !is_over; count++) {
		((volatile char *)buffer)[count * 509 % BYTES] = count;
		((volatile char *)mapping)[count * 509 % BYTES] = count;
	}
	return unused;
}

static ssize_t try(enum way way, off_t offset)
{
	switch (way) {
	case DIRECT_WRITE:
		return pwrite(direct, buffer, 2 * BLOCK, offset);
	case DIRECT_READ:
		return pread(direct, buffer, 2 * BLOCK, offset);
	case READ_INTO_MAPPING:
		return pread(direct, mapping, BLOCK, offset);
	case CACHED_WRITE:
		return pwrite(cached, buffer, 100, offset + 4000);
	case CACHED_READ:
		posix_fadvise(cached, 0, 0, POSIX_FADV_DONTNEED);
		return pread(cached, buffer, 100, offset);
	default:
		/* No msync: that gives EIO once a direct write has met a dirty mapped page, as on ext4. */
		return sync_file_range(cached, 0, 0, SYNC_FILE_RANGE_WRITE);
	}
}

static void *work(void *argument)
{
	unsigned int seed = (long)argument;

	for (int round = 0; round < rounds; round++)
		if (try((long)argument % WAYS, rand_r(&seed) % (BLOCKS - 1) * BLOCK) < 0)
			err(1, "way %ld", (long)argument % WAYS);
	return NULL;
}

int main(int count, char **arguments)
{
	pthread_t scribbler, workers[WAYS + 1];

	if (count != 3)
		errx(2, "usage: changing-buffers FILE ROUNDS");
	rounds = atoi(arguments[2]);
	cached = open(arguments[1], O_RDWR | O_CREAT, 0644);
	direct = open(arguments[1], O_RDWR | O_DIRECT);
	if (direct < 0 || pwrite(direct, buffer, BYTES, 0) != BYTES)
		err(1, "%s", arguments[1]);
	mapping = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, cached, 0);
	if (mapping == MAP_FAILED)
		err(1, "mmap");
	pthread_create(&scribbler, NULL, scribble, NULL);
	for (long index = 0; index <= WAYS; index++)
		pthread_create(&workers[index], NULL, work, (void *)index);
	for (int index = 0; index <= WAYS; index++)
		pthread_join(workers[index], NULL);
	is_over = 1;
	return pthread_join(scribbler, NULL);
}
