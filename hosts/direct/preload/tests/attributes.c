/* The calls with which cp, tar and SQLite finish a file. */
#include "case.h"

#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/xattr.h>

#define ACL "system.posix_acl_access"
/* The three entries of a mode. */
#define PLAIN_ACL(owner, group, other) \
	"\2\0\0\0" "\1\0" owner "\0\377\377\377\377" "\4\0" group "\0\377\377\377\377" \
	"\40\0" other "\0\377\377\377\377"

static struct stat stat_of(int fd)
{
	struct stat found;

	MUST(fstat(fd, &found) == 0);
	return found;
}

CASE(attributes_stay_direct)
{
	struct timespec times[] = { { 1000, 1 }, { -2000, 999999999 } };
	int fd = fresh("f", "text"), reader = open("f", O_RDONLY);

	put(fd, "cached");
	put(fd, "cached");
	SHOW(futimens(fd, times));
	SHOW(stat_of(reader).st_atim.tv_nsec);
	SHOW(stat_of(reader).st_mtim.tv_sec);
	SHOW(futimens(reader, (struct timespec[]){ { 0, UTIME_NOW }, { 0, UTIME_OMIT } }));
	SHOW(stat_of(fd).st_atim.tv_sec > 1000);
	SHOW(stat_of(fd).st_mtim.tv_nsec);
	SHOW(futimens(fd, NULL));
	SHOW(stat_of(fd).st_mtim.tv_sec > 1000);
	SHOW(fchmod(reader, 01751));
	SHOW(stat_of(fd).st_mode);
	SHOW(fchown(fd, geteuid(), getegid()));
	SHOW(fchown(fd, -1, -1));
	SHOW(fsetxattr(fd, ACL, PLAIN_ACL("\6", "\4", "\0"), 28, 0));
	SHOW(stat_of(reader).st_mode);
	SHOW(fgetxattr(fd, ACL, NULL, 0));
	MUST_BE_DIRECT(fd);
	MUST_BE_DIRECT(reader);
	SHOW(stat_of(open(BY_KERNEL("f"), O_RDONLY)).st_mode);
}

CASE(extended_attributes_stay_direct)
{
	char value[40] = "";
	int fd = fresh("f", "text");

	SHOW(flistxattr(fd, value, sizeof(value)));
	SHOW(fsetxattr(fd, "user.a", "first", 5, XATTR_REPLACE));
	SHOW(fsetxattr(fd, "user.a", "first", 5, XATTR_CREATE));
	SHOW(fsetxattr(fd, "user.a", "again", 5, XATTR_CREATE));
	SHOW(fgetxattr(fd, "user.a", NULL, 0));
	SHOW(fgetxattr(fd, "user.a", value, 4));
	SHOW(fgetxattr(fd, "user.a", value, sizeof(value)));
	puts(value);
	SHOW(fgetxattr(fd, "user.b", value, sizeof(value)));
	SHOW(flistxattr(fd, NULL, 0));
	SHOW(flistxattr(fd, value, 3));
	SHOW(flistxattr(fd, value, sizeof(value)));
	puts(value);
	SHOW(fsetxattr(fd, "user.a", NULL, 0, 0));
	SHOW(fgetxattr(fd, "user.a", value, sizeof(value)));
	MUST_BE_DIRECT(fd);
}

CASE(attributes_that_the_kernel_judges)
{
	char value[40];
	int fd = fresh("setgid", "");

	SHOW(fchmod(fd, 06755));
	SHOW(stat_of(fd).st_mode);
	SHOW(fchown(fd, -1, -1));
	SHOW(stat_of(fd).st_mode);
	SHOW(fchown(fresh("1", ""), 12345, -1));
	SHOW(fchown(fresh("2", ""), -1, 12345));
	SHOW(futimens(fresh("3", ""), (struct timespec[]){ { 0, -1 }, { 0, 0 } }));
	SHOW(fsetxattr(fresh("4", ""), ACL, PLAIN_ACL("\10", "\4", "\0"), 28, 0));
	SHOW(fsetxattr(fresh("5", ""), "user.", "", 0, 0));
	SHOW(fsetxattr(fresh("6", ""), "trusted.a", "", 0, 0));
	SHOW(fsetxattr(fresh("7", ""), "user.a", "", 0, 4));
	SHOW(fchmod(fd = fresh("8", ""), 0));
	SHOW(fsetxattr(fd, "user.a", "", 0, 0));
	SHOW(fchmod(fd = fresh("9", ""), 0));
	SHOW(fgetxattr(fd, "user.a", value, sizeof(value)));
}

CASE(a_file_that_is_made_read_only_keeps_its_name)
{
	char link[40], target[4096] = "";
	int fd = fresh("f", "text");

	SHOW(fchmod(fd, 0444));
	sprintf(link, "/proc/self/fd/%d", dup(fd));
	MUST(readlink(link, target, sizeof(target) - 1) > 0);
	puts(basename(target));
}

CASE(copies_stay_direct)
{
	static char bytes[3 * 4096 + 5], copy[sizeof(bytes) + 1];
	int from = fresh("f", "0123456789"), to = fresh("g", "ab"), large = fresh("h", "");
	off_t source = 2, target = 9;

	SHOW(copy_file_range(from, NULL, to, NULL, 100, 0));
	SHOW(copy_file_range(from, &source, to, NULL, 3, 0));
	SHOW(copy_file_range(from, &source, to, &target, 100, 0));
	SHOW(source * 100 + target);
	SHOW(lseek(from, 0, SEEK_CUR) * 100 + lseek(to, 0, SEEK_CUR));
	show_file("g");

	SHOW(write(large, memset(bytes, 'x', sizeof(bytes)), sizeof(bytes)));
	SHOW(lseek(large, 0, SEEK_SET) + lseek(to, 0, SEEK_SET));
	SHOW(copy_file_range(large, NULL, to, NULL, 1L << 62, 0));
	put(to, "!");
	SHOW(pwrite(large, "y", 1, 0));
	SHOW(pread(to, copy, sizeof(copy), 0));
	SHOW(memcmp(bytes, copy, sizeof(bytes)));
	/* The plain directory may be able to clone. */
	MUST(ioctl(to, FICLONE, from) < 0 ? errno == EOPNOTSUPP : !is_under_wappa_run());
	MUST_BE_DIRECT(from);
	MUST_BE_DIRECT(to);
	MUST_BE_DIRECT(large);
}

CASE(copies_that_fail)
{
	char path[] = "/dev/shm/wappa-XXXXXX";
	int fd = fresh("f", "text"), foreign = mkstemp(path);
	off_t negative = -1, start = 0;

	MUST(unlink(path) == 0);
	SHOW(copy_file_range(fd, NULL, foreign, NULL, 1, 0));
	SHOW(copy_file_range(foreign, NULL, fd, NULL, 1, 0));
	SHOW(ioctl(fd, FICLONE, foreign));
	SHOW(ioctl(foreign, FICLONE, fd));
	MUST_BE_DIRECT(fd);
	SHOW(copy_file_range(fresh("1", "text"), &negative, fresh("2", ""), NULL, 1, 0));
	SHOW(copy_file_range(fresh("3", "text"), &start, open("f", O_RDONLY), NULL, 1, 0));
	SHOW(copy_file_range(fresh("4", "text"), &start, open("f", O_WRONLY | O_APPEND), NULL, 1, 0));
	SHOW(copy_file_range(open("f", O_WRONLY), NULL, fresh("5", ""), NULL, 1, 0));
	SHOW(copy_file_range(open(".", O_DIRECTORY), NULL, fresh("6", ""), NULL, 1, 0));
	SHOW(copy_file_range(fresh("7", "text"), &start, fresh("8", ""), NULL, 1, 1));
	SHOW(copy_file_range(fresh("9", "text"), NULL, 999, NULL, 1, 0));
}

CASE(a_directory_is_synced_directly)
{
	char byte;

	SHOW(mkdir("d", 0755));
	close(fresh("d/journal", ""));
	int dir = open("d", O_RDONLY);

	SHOW(fcntl(dir, F_GETFL));
	SHOW(fdatasync(dir));
	SHOW(close(openat(dir, "f", O_CREAT, 0644)));
	SHOW(fsync(dir));
	MUST_BE_DIRECT(dir);
	SHOW(read(dir, &byte, 1));
	SHOW(fcntl(dir, F_GETFL));
}
