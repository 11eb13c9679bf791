/* The calls that are served directly. */
#include "case.h"

#include <ftw.h>
#include <sys/ioctl.h>
#include <sys/statfs.h>

CASE(reading_and_writing)
{
	char a[4] = "", b[8] = "";
	struct iovec out[] = { { "ab", 2 }, { NULL, 0 }, { "cde", 3 } }, in[] = { { a, 3 }, { b, 7 } };
	int fd = fresh("f", "0123456789");

	SHOW(fd);
	SHOW(lseek(fd, -8, SEEK_CUR));
	show_read(fd, 3);
	SHOW(pwrite(fd, "X", 1, 12));
	SHOW(writev(fd, out, 3));
	SHOW(pwritev(fd, out, 3, 14));
	SHOW(pwritev2(fd, out, 1, -1, 0));
	SHOW(preadv(fd, in, 2, 1));
	SHOW(readv(fd, in, 2));
	printf("%s %s\n", a, b);
	SHOW(read(fd, a, 1));
	SHOW(pread(fd, a, 1, 1000));
	SHOW(write(fd, "", 0));
	SHOW(ftruncate(fd, 16));
	SHOW(fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, 9000));
	SHOW(lseek(fd, 0, SEEK_END));
	SHOW(posix_fallocate(fd, 10, 10));
	SHOW(fsync(fd));
	SHOW(fdatasync(fd));
	MUST_BE_DIRECT(fd);
	SHOW(close(fd));
	SHOW(close(fd));
	show_file("f");
}

CASE(large_transfers)
{
	enum { LEN = 3 << 20 };
	static unsigned char out[LEN], in[LEN + 5000];
	struct iovec iov[] = { { out, 300001 }, { out + 300001, LEN - 300001 } };
	int fd = fresh("f", ""), appending = open("f", O_WRONLY | O_APPEND);

	for (size_t at = 0; at < LEN; at++)
		out[at] = at % 251;
	SHOW(writev(fd, iov, 2));
	SHOW(pread(fd, in, sizeof(in), 0));
	SHOW(memcmp(in, out, LEN));
	MUST_BE_DIRECT(fd);
	SHOW(write(appending, out, LEN));
	SHOW(read(fd, in, sizeof(in)));
	SHOW(memcmp(in, out, LEN));
}

CASE(hints_stay_direct)
{
	struct statfs volume;
	unsigned long lifetime = RWH_WRITE_LIFE_SHORT;
	int fd = fresh("f", "text");

	SHOW(fcntl(fd, F_SETFD, FD_CLOEXEC));
	SHOW(fcntl(fd, F_GETFD));
	SHOW(ioctl(fd, FIONCLEX));
	SHOW(fcntl(fd, F_GETFD));
	SHOW(fcntl(fd, F_GETFL));
	SHOW(fcntl(fd, F_SETFL, O_RDWR));
	SHOW(fcntl(fd, F_SET_RW_HINT, &lifetime));
	SHOW(posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM));
	SHOW(readahead(fd, 0, 4096));
	SHOW(sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE));
	SHOW(fstatfs(fd, &volume));
	SHOW(volume.f_namelen);
	SHOW(isatty(fd));
	MUST_BE_DIRECT(fd);
	SHOW(fcntl(fd, F_SETFL, O_APPEND));
	SHOW(fcntl(fd, F_GETFL));
}

CASE(errors)
{
	char byte, name[300] = "";
	void *volatile nowhere = NULL;

	close(fresh("f", "text"));
	SHOW(mkdir("d", 0755));
	SHOW(read(open("f", O_WRONLY), &byte, 1));
	SHOW(write(open("f", O_RDONLY), "x", 1));
	SHOW(ftruncate(open("f", O_RDONLY), 0));
	SHOW(ftruncate(fresh("1", ""), -1));
	SHOW(lseek(fresh("2", ""), -1, SEEK_SET));
	SHOW(pread(fresh("3", ""), &byte, 1, -1));
	SHOW(write(fresh("4", ""), nowhere, 1));
	SHOW(fstat(fresh("5", ""), nowhere));
	SHOW(posix_fallocate(fresh("6", ""), 0, 0));
	SHOW(openat(fresh("7", ""), "x", O_RDONLY));
	SHOW(open(nowhere, O_RDONLY));
	SHOW(open("", O_RDONLY));
	SHOW(open("f", O_CREAT | O_EXCL, 0644));
	SHOW(open("f/", O_RDONLY));
	SHOW(open("f/.", O_RDONLY));
	SHOW(open("f/x", O_RDONLY));
	SHOW(open("new/", O_CREAT, 0644));
	SHOW(open("none/x", O_CREAT, 0644));
	SHOW(open("d", O_WRONLY));
	SHOW(open("f", O_DIRECTORY));
	SHOW(open(memset(name, 'n', 256), O_CREAT, 0644));
	SHOW(mkdir("f", 0755));
	SHOW(mkdir(".", 0755));
	SHOW(unlink("d"));
	SHOW(unlink("f/"));
	SHOW(rename("f", "d"));
	SHOW(rename("f", "g/"));
	SHOW(rename("none", "g"));
	SHOW(renameat2(AT_FDCWD, "f", AT_FDCWD, "1", RENAME_NOREPLACE));
	SHOW(access("f", X_OK));
	SHOW(opendir("f"));
	SHOW(remove("d"));
	SHOW(remove("f"));
	SHOW(remove("f"));
	SHOW(open("1", O_RDONLY));
}

static void must_match_kernel(const char *path, const struct stat *given)
{
	struct stat kernel;

	MUST(lstat(path, &kernel) == 0);
	MUST(!memcmp(given, &kernel, sizeof(kernel)));
}

CASE(attributes)
{
	struct stat st;
	struct statx ours, kernel;
	int fd = fresh("f", "text");

	MUST(fstat(fd, &st) == 0), must_match_kernel(BY_KERNEL("f"), &st);
	MUST(stat("./f", &st) == 0), must_match_kernel(BY_KERNEL("f"), &st);
	MUST(fstatat(fd, "", &st, AT_EMPTY_PATH) == 0), must_match_kernel(BY_KERNEL("f"), &st);
	MUST(stat(".", &st) == 0), must_match_kernel(BY_KERNEL("."), &st);
	MUST(syscall(SYS_fstat, fd, &st) == 0), must_match_kernel(BY_KERNEL("f"), &st);
	SHOW(statx(AT_FDCWD, "f", 0, STATX_ALL, &ours));
	MUST(statx(AT_FDCWD, BY_KERNEL("f"), 0, STATX_ALL, &kernel) == 0);
	ours.stx_attributes_mask = kernel.stx_attributes_mask;
	SHOW(memcmp(&ours, &kernel, sizeof(kernel)));
	MUST_BE_DIRECT(fd);

	SHOW(umask(027));
	MUST(fstat(creat("g", 0777), &st) == 0), SHOW(st.st_mode);
	MUST(mkdir("d", 07777) == 0 && stat("d", &st) == 0), SHOW(st.st_mode);
	SHOW(syscall(SYS_umask, 070));
	MUST(fstat(creat("h", 0666), &st) == 0), SHOW(st.st_mode);
}

CASE(symbolic_links)
{
	struct stat st;
	char here[4096], outside[4200];

	close(fresh("f", "inside"));
	snprintf(outside, sizeof(outside), "/proc/self/root%s", getcwd(here, sizeof(here)));
	SHOW(symlink("f", "near") | symlink("/dev", "away") | symlink(outside, "back"));
	SHOW(symlink("made", "dangling"));
	show_file("near");
	show_file("back/f");
	show_read(open("away/zero", O_RDONLY), 2);
	MUST(stat("away/../dev/null", &st) == 0), SHOW(st.st_mode);
	MUST(stat("near", &st) == 0), SHOW(st.st_mode);
	MUST(lstat("near", &st) == 0), SHOW(st.st_mode);
	MUST(lstat("away/", &st) == 0), SHOW(S_ISDIR(st.st_mode));
	SHOW(open("near", O_RDONLY | O_NOFOLLOW));
	SHOW(access("dangling", F_OK));
	put(creat("dangling", 0644), "through a link");
	show_file("made");
	SHOW(opendir("away") != NULL);
	SHOW(unlink("near"));
	SHOW(access("f", R_OK | W_OK));
}

static int show_from_inside(const char *path, const struct stat *st, int type, struct FTW *at)
{
	(void)st;
	if (type == FTW_F)
		show_file(path + at->base);
	return 0;
}

CASE(directories_that_move)
{
	SHOW(mkdir("a", 0755) | mkdir("b", 0755));
	close(fresh("a/f", "first"));
	close(fresh("b/f", "second"));
	int top = open(".", O_RDONLY), dir = open("a", O_PATH);

	show_read(openat(dir, "f", O_RDONLY), 9);
	SHOW(close(dir));
	SHOW(open("b", O_RDONLY) == dir);
	show_read(openat(dir, "f", O_RDONLY), 9);
	SHOW(chdir("a"));
	show_file("f");
	IN_CHILD(MUST(renameat2(top, "a", top, "b", RENAME_EXCHANGE) == 0));
	show_file("f");
	show_file("../a/f");
	show_read(openat(dir, "f", O_RDONLY), 9);
	close(fresh("g", "direct again"));
	SHOW(renameat(AT_FDCWD, "g", dir, "f"));
	SHOW(fchdir(dir));
	show_file("f");
	SHOW(unlink("f") | unlinkat(top, "a", AT_REMOVEDIR));
	SHOW(creat("late", 0644));
	SHOW(fchdir(top));
	SHOW(access("b/f", F_OK));
	SHOW(nftw(".", show_from_inside, 4, FTW_CHDIR));
}

/*
 * A checksum of a listing that depends neither on the order of the entries nor on their inode
 * numbers.
 */
static long digest(DIR *dir)
{
	long sum = 0;

	for (struct dirent *entry; (entry = readdir(dir));)
		sum += 1000000 + atoi(entry->d_name) + entry->d_type;
	return sum;
}

CASE(listing)
{
	char name[256];
	struct stat st;

	SHOW(mkdir("few", 0755) | mkdir("many", 0755) | mkdir("few/7", 0755));
	for (int n = 0; n < 1500; n++)
		sprintf(name, "many/%0200d", n), close(fresh(name, ""));
	DIR *few = opendir("few"), *many = opendir("many/");

	MUST(readdir(many));
	long second = telldir(many);

	strcpy(name, readdir(many)->d_name);
	SHOW(rename("few", "moved") | rename("many", "also"));
	rewinddir(many);
	SHOW(digest(many));
	seekdir(many, second);
	SHOW(strcmp(readdir(many)->d_name, name));
	SHOW(digest(few));
	close(fresh("moved/90", ""));
	rewinddir(few);
	SHOW(digest(few));
	SHOW(fstatat(dirfd(few), "90", &st, 0));
	SHOW(closedir(few) | closedir(many));

	many = opendir("also");
	for (struct dirent *entry; (entry = readdir(many));)
		MUST(*entry->d_name == '.' || unlinkat(dirfd(many), entry->d_name, 0) == 0);
	SHOW(rmdir("also"));
	few = opendir("moved");
	IN_CHILD(SHOW(digest(few)));
	SHOW(digest(fdopendir(open("moved", O_RDONLY))));
}
