/* What the kernel and other processes make of direct files. */
#include "case.h"

#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/resource.h>

static void show_name(int fd)
{
	char path[64], target[4096] = "";

	sprintf(path, "/proc/self/fd/%d", fd);
	MUST(readlink(path, target, sizeof(target) - 1) > 0);
	puts(basename(target));
}

CASE(names_in_proc)
{
	int mapped = fresh("mapped", "text"), moved = fresh("old", ""), removed = fresh("removed", "");
	char line[4200];
	long count = 0;

	MUST(mmap(NULL, 4, PROT_READ, MAP_SHARED, mapped, 0) != MAP_FAILED);
	SHOW(rename("old", "new") | unlink("removed"));
	show_name(mapped), show_name(moved), show_name(removed);
	for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof(line), maps);)
		count += !!strstr(line, "/mapped\n");
	SHOW(count);
	fresh("open", "");
	for (DIR *dir = opendir("/proc/self/fd"); readdir(dir);)
		count++;
	SHOW(count);
}

static long exec_error(const char *path)
{
	int status;

	if (fork() == 0)
		execl(path, path, NULL), _exit(errno);
	return wait(&status) > 0 ? WEXITSTATUS(status) : -1;
}

CASE(a_program_that_is_being_written)
{
	FILE *other = other_shell();
	int fd = open("script", O_WRONLY | O_CREAT, 0755);

	put(fd, "#!/bin/sh\n");
	run_in(other, "./script 2>&1 | grep -c busy");
	MUST_BE_DIRECT(fd);
	SHOW(close(fd));
	SHOW(exec_error("./script"));
	/* The child exits with the file still open. */
	IN_CHILD(put(open("left open", O_WRONLY | O_CREAT, 0755), "#!/bin/sh\n"));
	SHOW(exec_error("./left open"));
}

static void show_events(int watcher)
{
	char events[4096] __attribute__((aligned(8)));
	ssize_t len = read(watcher, events, sizeof(events));

	for (struct inotify_event *it = (void *)events; (char *)it < events + len; it = (void *)(it->name + it->len))
		printf("event %x %.*s\n", it->mask, it->len, it->name);
}

CASE(watching)
{
	int watcher = inotify_init1(IN_NONBLOCK), changes = IN_CREATE | IN_MODIFY | IN_MOVE | IN_DELETE | IN_CLOSE_WRITE;

	SHOW(mkdir("d", 0755) | mkdir("unwatched", 0755));
	int early = fresh("d/early", "a"), single = fresh("single", "a"), finished = fresh("d/finished", "a");

	put(early, "b"), put(early, "cached");
	SHOW(inotify_add_watch(watcher, "d", changes));
	SHOW(close(finished));
	put(early, "c");
	put(creat("d/new", 0644), "text");
	SHOW(rename("d/new", "d/moved") | unlink("d/moved") | mkdir("d/sub", 0755) | close(early));
	SHOW(inotify_add_watch(watcher, "single", changes));
	put(single, "b");
	show_events(watcher);
	close(fresh("unwatched/f", ""));
}

CASE(running_out_of_descriptors)
{
	int fd = fresh("f", "a");

	SHOW(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 400, 400 }));
	int direct = fresh("g", "");

	while (open("f", O_RDONLY) >= 0)
		;
	IN_CHILD(put(direct, "child"));
	SHOW(flock(direct, LOCK_SH));
	put(direct, "b");
	put(fd, "c");
	closefrom(3);
	show_file("f");
	show_file("g");
}

CASE(open_directories_that_others_move_and_remove)
{
	FILE *other = other_shell();
	struct stat st;

	SHOW(mkdir("a", 0755) | mkdir("a/moved", 0755) | mkdir("removed", 0755) | mkdir("closed", 0755));
	close(fresh("a/moved/f", "text"));
	int moved = open("a/moved", O_DIRECTORY), removed = open("removed", O_DIRECTORY);
	int closed = open("closed", O_DIRECTORY), top = open(".", O_DIRECTORY);

	MUST_BE_DIRECT(moved), MUST_BE_DIRECT(removed), MUST_BE_DIRECT(closed);
	run_in(other, "mv a b; mv b/moved b/there; rmdir removed; mkdir -p a/moved removed");
	show_read(openat(moved, "f", O_RDONLY), 9);
	SHOW(fsync(moved));
	show_name(moved);
	MUST(fstat(removed, &st) == 0), SHOW(st.st_nlink);
	SHOW(fchdir(removed));
	SHOW(creat("late", 0644));
	SHOW(fchdir(top) | chmod("closed", 0));
	SHOW(readdir(fdopendir(dup(closed))) != NULL);
	SHOW(read(open(".", O_DIRECTORY), &st, 1));
}
