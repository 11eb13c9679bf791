/* The ways in which a descriptor reaches the kernel. */
#include "case.h"

#include <aio.h>
#include <linux/aio_abi.h>
#include <linux/io_uring.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/xattr.h>

CASE(duplicates_share_an_offset)
{
	int fd = fresh("f", "a"), other = fresh("g", "kept"), copy = dup(fd);

	put(copy, "b");
	put(fcntl(fd, F_DUPFD_CLOEXEC, 50), "c");
	SHOW(dup2(other, other));
	SHOW(dup2(99, other));
	put(other, "!");
	SHOW(dup3(fd, other, O_CLOEXEC));
	put(other, "d");
	SHOW(close(fd));
	SHOW(lseek(copy, 0, SEEK_CUR));
	show_file("f");
	show_file("g");
}

CASE(redirection)
{
	int fd = fresh("f", "before "), saved = dup(1);

	MUST(dup2(fd, 1) == 1);
	printf("by stdio");
	MUST(close(1) == 0 && creat("g", 0644) == 1);
	printf("landed on 1");
	MUST(dup2(saved, 1) == 1);
	put(fd, " after");
	show_file("f");
	show_file("g");
}

CASE(stdio)
{
	FILE *file = fdopen(fresh("f", "one "), "r+");

	SHOW(fputs("two", file) >= 0 && fclose(file) == 0);
	SHOW(dprintf(fresh("g", "many: "), "%d %d %d %d %d %s %.1f %.1f", 1, 2, 3, 4, 5, "six", 7.5, 8.5));
	show_file("f");
	show_file("g");

	char name[] = "XXXXXX";

	MUST_BE_DIRECT(fileno(fopen("h", "w")));
	MUST_BE_DIRECT(mkstemp(name));
}

CASE(promotion_keeps_everything)
{
	FILE *other = other_shell();
	int nameless = fresh("f", "nameless"), moved = fresh("g", "moved");
	int read_only = open("h", O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK, 0);

	MUST_BE_DIRECT(read_only);
	put(read_only, "no permissions");
	run_in(other, "rm f; mv g f");
	close(fresh("g", "impostor"));
	for (int n = 0; n < 3; n++) {
		int fd = (int[]){ nameless, moved, read_only }[n];

		SHOW(lseek(fd, 2, SEEK_SET));
		SHOW(flock(fd, LOCK_SH));
		MUST(!is_placeholder(fd));
		SHOW(fcntl(fd, F_GETFL));
		SHOW(fcntl(fd, F_GETFD));
		show_read(fd, 3);
		put(fd, "+");
		SHOW(lseek(fd, 0, SEEK_SET));
		show_read(fd, 99);
	}
}

CASE(mapping)
{
	int fd = fresh("f", "0123456789"), other = open("f", O_RDWR);
	char *map = mmap(NULL, 10, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	MUST(map != MAP_FAILED && close(fd) == 0);
	map[1] = 'm';
	show_read(other, 4);
	IN_CHILD(put(open("f", O_WRONLY), "w"));
	printf("%.10s\n", map);
	map[9] = 'z';
	SHOW(munmap(map, 10));
	show_file("f");
}

static bool others_can_lock(const char *path)
{
	int status;

	if (fork() == 0)
		_exit(lockf(open(path, O_RDWR), F_TLOCK, 0) != 0);
	return wait(&status) > 0 && status == 0;
}

CASE(locks)
{
	struct flock whole = { .l_type = F_WRLCK };
	int fd = fresh("f", ""), earlier = open("f", O_RDONLY), unlocked = fresh("g", "");

	SHOW(fcntl(fd, F_SETLK, &whole));
	MUST_BE_DIRECT(unlocked);
	int later = open("f", O_RDONLY);

	SHOW(later);
	SHOW(fcntl(later, F_GETFD));
	SHOW(others_can_lock("f"));
	SHOW(close(earlier));
	SHOW(others_can_lock("f"));
	SHOW(lockf(fd, F_LOCK, 0));
	SHOW(others_can_lock("f"));
	SHOW(close(open("f", O_RDONLY)));
	SHOW(others_can_lock("f"));

	fd = fresh("h", "");
	SHOW(close(later));
	SHOW(open("f", O_RDONLY));
	SHOW(flock(fd, LOCK_EX));
	SHOW(flock(open("h", O_RDONLY), LOCK_SH | LOCK_NB));
}

CASE(passing)
{
	int ends[2], fd = fresh("f", "sent ");
	union {
		struct cmsghdr header;
		char bytes[CMSG_SPACE(sizeof(fd))];
	} control = { { CMSG_LEN(sizeof(fd)), SOL_SOCKET, SCM_RIGHTS } };
	struct msghdr message = { .msg_control = &control, .msg_controllen = sizeof(control) };

	memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
	SHOW(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
	SHOW(sendmsg(ends[0], &message, 0));
	SHOW(recvmsg(ends[1], &message, 0));
	put(fd, "and ");
	memcpy(&fd, CMSG_DATA(&control.header), sizeof(fd));
	put(fd, "received");
	show_file("f");
}

/* A new file of ten bytes, at its start. */
static int another(void)
{
	static int count;
	char name[16];

	sprintf(name, "%d", count++);
	int fd = fresh(name, "0123456789");

	MUST(lseek(fd, 0, SEEK_SET) == 0);
	return fd;
}

static const char *named(const char *dir, int fd)
{
	static char path[64];

	sprintf(path, "%s/%d", dir, fd);
	return path;
}

CASE(calls_of_the_kernel)
{
	int ends[2], count, fd = another();
	char target[4096] = "";
	struct pollfd watched = { another(), POLLIN, 0 };
	fd_set set;

	FD_ZERO(&set);
	FD_SET(fd, &set);
	SHOW(select(1 << 30, &set, NULL, NULL, NULL));
	SHOW(poll(&watched, 1, -1));
	SHOW(watched.revents);
	SHOW(pipe(ends));
	SHOW(splice(another(), NULL, ends[1], NULL, 4, 0));
	SHOW(sendfile(another(), another(), NULL, 5));
	SHOW(copy_file_range(another(), NULL, another(), NULL, 6, 0));
	SHOW(ioctl(another(), FIONREAD, &count) ?: count);
	SHOW(lseek(another(), 0, SEEK_HOLE));
	SHOW(fallocate(another(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 4));
	SHOW(fchmod(another(), 0600));
	SHOW(fchown(another(), -1, -1));
	SHOW(fremovexattr(another(), "nonsense"));
	SHOW(getsockname(another(), NULL, NULL));
	SHOW(syscall(SYS_read, another(), target, 3));
	SHOW(linkat(AT_FDCWD, named("/proc/self/fd", another()), AT_FDCWD, "link", AT_SYMLINK_FOLLOW));
	show_file("link");
	show_read(open(named("/dev/fd", another()), O_RDONLY), 5);
	SHOW(fgetc(fopen(named("/proc/self/fd", another()), "r")));
	MUST(readlink(named("/proc/self/fd", another()), target, sizeof(target) - 1) > 0);
	puts(basename(target));
}

CASE(asynchronous_io)
{
	char text[5] = "";
	struct aiocb request = { .aio_fildes = another(), .aio_buf = text, .aio_nbytes = 4 };
	struct iocb block = { .aio_fildes = another(), .aio_buf = (long)text, .aio_nbytes = 2, .aio_offset = 8 };
	struct io_event event;
	aio_context_t context = 0;

	MUST(aio_read(&request) == 0);
	while (aio_error(&request) == EINPROGRESS)
		usleep(1000);
	SHOW(aio_return(&request));
	/* As libaio does it. */
	SHOW(syscall(SYS_io_setup, 1, &context));
	SHOW(syscall(SYS_io_submit, context, 1, &(struct iocb *){ &block }));
	SHOW(syscall(SYS_io_getevents, context, 1, 1, &event, NULL));
	puts(text);
}

/* As fio does it. If io_uring is disabled, the file may stay direct. */
CASE(setting_up_io_uring)
{
	struct io_uring_params parameters = {};
	int fd = another(), ring = raw(SYS_io_uring_setup, 1, (long)&parameters, 0, 0, 0);

	SHOW(mmap(NULL, 64, PROT_READ, MAP_SHARED, ring, IORING_OFF_SQES) != MAP_FAILED);
	MUST(ring < 0 || (!is_placeholder(fd) && !is_placeholder(creat("later", 0644))));
}

/* The library's own descriptors are among these. */
CASE(closing_everything)
{
	int kept = fresh("kept", "a");

	fresh("f", "closed");
	closefrom(kept + 1);
	SHOW(write(kept + 1, "x", 1));
	put(kept, "b");
	SHOW(fresh("g", "closed too"));
	SHOW(close_range(kept + 1, kept + 1, 0));
	show_read(open("/dev/zero", O_RDONLY), 1);

	kept = fresh("later", "c");
	for (int fd = kept + 1; fd < 1024; fd++)
		close(fd);
	put(kept, "d");
	kept = fresh("last", "e");
	for (int fd = 1000; fd > 800; fd--)
		MUST(dup2(1, fd) == fd);
	put(kept, "f");
	close(fresh("anew", ""));
	SHOW(syscall(SYS_close, fresh("h", "")));
	show_read(open("/dev/zero", O_RDONLY), 1);
	show_file("kept");
	show_file("later");
	show_file("last");
}
