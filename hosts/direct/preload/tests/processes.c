/* Children, other programs, and changes to the process. */
#include "case.h"

#include <spawn.h>
#include <sys/mount.h>
#include <sys/resource.h>

CASE(forks_share_an_offset)
{
	int fd = fresh("f", "parent ");

	IN_CHILD(put(fd, "child "), close(fresh("g", "the child's own")));
	put(fd, "parent");
	fd = fresh("h", "parent ");
	pid_t child = _Fork();

	if (child == 0)
		put(fd, "child"), close(fresh("i", "")), _exit(0);
	await(child);
	show_file("f");
	show_file("g");
	show_file("h");
}

CASE(exec)
{
	SHOW(fresh("f", "before "));
	SHOW(open("f", O_RDONLY | O_CLOEXEC));
	execl("/bin/sh", "sh", "-c", "echo $* >&3; cat f; ls /dev/fd/4 2>&-; echo $?", "sh", "more", "than",
	      "six", "arguments", NULL);
	MUST(false);
}

CASE(spawning)
{
	char *echo[] = { "echo", "spawned", NULL };
	posix_spawn_file_actions_t actions;
	pid_t child;
	int private = creat("private", 0644);

	SHOW(fcntl(private, F_SETFD, FD_CLOEXEC));
	SHOW(fresh("f", "by system: "));
	SHOW(system("echo hello >&4"));
	SHOW(fresh("g", "by popen: "));
	SHOW(pclose(popen("echo hello >&5", "r")));
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, private, 1);
	MUST(posix_spawnp(&child, "echo", &actions, NULL, echo, environ) == 0);
	await(child);
	put(private, "parent");
	show_file("f");
	show_file("g");
	show_file("private");
}

static void note_signal(int signal)
{
	printf("signal %d\n", signal);
}

CASE(a_vfork_child_changes_nothing)
{
	struct stat st;
	int fd = fresh("f", "parent ");

	SHOW(mkdir("d", 0755));
	signal(SIGUSR1, note_signal);
	pid_t child = vfork();

	if (child == 0) {
		signal(SIGUSR1, exit);
		umask(0777);
		MUST(chdir("d") == 0 && dup2(fd, 1) == 1);
		closefrom(3);
		execlp("echo", "echo", "child", NULL);
		_exit(1);
	}
	await(child);
	raise(SIGUSR1);
	put(fd, "parent");
	MUST(fstat(fresh("g", ""), &st) == 0), SHOW(st.st_mode);
	show_file("f");
}

CASE(appending_with_and_without_the_library)
{
	enum { WRITERS = 4, LINES = 300 };
	int seen[WRITERS] = {}, writer, line;
	pid_t children[WRITERS];

	close(fresh("log", ""));
	for (writer = 0; writer < WRITERS; writer++) {
		if ((children[writer] = fork()))
			continue;
		/*
		 * Writer 0 goes through the kernel. Each writer keeps reopening, so the file keeps
		 * moving between the kernel and the direct path.
		 */
		for (line = 0; line < LINES;) {
			int flags = O_WRONLY | O_APPEND;
			int fd = open(writer ? "log" : BY_KERNEL("log"), flags);
			char text[32];

			for (int last = line + 10; line < last; line++)
				sprintf(text, "%d %d\n", writer, line), put(fd, text);
			MUST(close(fd) == 0);
			usleep(writer ? 200 : 1000);
		}
		_exit(0);
	}
	for (writer = 0; writer < WRITERS; writer++)
		await(children[writer]);
	for (FILE *log = fopen("log", "r"); fscanf(log, "%d %d\n", &writer, &line) == 2;)
		MUST(writer < WRITERS && line == seen[writer]++);
	for (writer = 0; writer < WRITERS; writer++)
		SHOW(seen[writer]);
}

CASE(others_see_completed_writes)
{
	struct stat st;
	FILE *other = other_shell();
	int fd = fresh("f", "a"), reader = open("f", O_RDONLY);

	put(fd, "b");
	put(fd, "c");
	show_read(reader, 1);
	put(fd, "d");
	SHOW(access("g", F_OK));
	run_in(other, "cat f; printf XYZ 1<>f; printf e >>f; echo new >g");
	show_read(reader, 9);
	MUST(stat("f", &st) == 0), SHOW(st.st_size);
	show_file("g");
	run_in(other, "mv g f");
	SHOW(access("g", F_OK));
	show_file("f");
}

CASE(a_limit_on_file_size)
{
	int fd = fresh("f", "1234");

	signal(SIGXFSZ, note_signal);
	SHOW(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 6, 6 }));
	SHOW(write(fd, "5678", 4));
	SHOW(write(fd, "9", 1));
	SHOW(system("echo 1234567 2>&- >g; true") != 0);
	show_file("g");
}

CASE(root_dropping_privileges)
{
	int fd = fresh("secret", "opened by root");

	SHOW(chmod("secret", 0600) | setuid(0));
	close(fresh("still direct", ""));
	SHOW(setgid(65534) | setuid(65534));
	SHOW(open("secret", O_RDONLY));
	SHOW(creat("new", 0644));
	SHOW(unlink("secret"));
	SHOW(lseek(fd, 0, SEEK_SET));
	show_read(fd, 99);
}

CASE(root_changing_root)
{
	SHOW(mkdir("jail", 0755));
	close(fresh("jail/f", "inside"));
	int fd = fresh("f", "outside");
	DIR *dir = opendir(".");

	SHOW(chroot("jail"));
	show_file("/f");
	SHOW(fchmod(fd, 0600));
	show_read(openat(dirfd(dir), "f", O_RDONLY), 99);
}

CASE(root_mounting_inside)
{
	SHOW(mkdir("own", 0755) | mkdir("other", 0755));
	close(fresh("other/f", "hidden"));
	SHOW(system("mount -t tmpfs none other && sleep 0.01"));
	SHOW(access("other/f", F_OK));
	SHOW(umount("other"));
	close(fresh("own/f", "hidden"));
	SHOW(mount("none", "own", "tmpfs", 0, NULL));
	SHOW(access("own/f", F_OK));
	SHOW(umount("own"));
	show_file("own/f");
}
