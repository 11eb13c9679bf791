/* Without an argument this lists the cases, and with one it runs that case. */
#include "case.h"

static struct {
	const char *name;
	void (*run)(void);
} cases[128];
static size_t case_count;

void add_case(const char *name, void (*run)(void))
{
	MUST(case_count < sizeof(cases) / sizeof(*cases));
	cases[case_count].name = name;
	cases[case_count++].run = run;
}

void show(const char *call, long result)
{
	printf("%s = %ld %s\n", call, result, errno ? strerrorname_np(errno) : "");
}

void give_up(const char *file, int line, const char *condition)
{
	fprintf(stderr, "%s:%d: not so: %s (%m)\n", file, line, condition);
	_exit(1);
}

long raw(long number, long a, long b, long c, long d, long e)
{
	register long r10 __asm__("r10") = d, r8 __asm__("r8") = e;

	__asm__ volatile("syscall"
			 : "+a"(number)
			 : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8)
			 : "rcx", "r11", "memory");
	return number;
}

/* $FDINFO is a link to /proc/self/fdinfo, by a name that does not make the library promote the file. */
bool is_placeholder(int fd)
{
	char path[4096], info[256] = "";
	unsigned flags;

	snprintf(path, sizeof(path), "%s/%d", getenv("FDINFO"), fd);
	fd = open(path, O_RDONLY);
	MUST(read(fd, info, sizeof(info) - 1) > 0 && close(fd) == 0);
	MUST(sscanf(info, "pos: %*d flags: %o", &flags) == 1);
	return flags & O_PATH;
}

bool is_under_wappa_run(void)
{
	const char *preloaded = getenv("LD_PRELOAD");

	return preloaded && strstr(preloaded, "libwappa_preload.so");
}

int fresh(const char *path, const char *text)
{
	int fd = open(path, O_RDWR | O_CREAT | O_EXCL, 0644);

	MUST(fd >= 0);
	put(fd, text);
	MUST_BE_DIRECT(fd);
	return fd;
}

void put(int fd, const char *text)
{
	MUST(write(fd, text, strlen(text)) == (ssize_t)strlen(text));
}

void show_read(int fd, size_t len)
{
	char text[200];
	ssize_t done = read(fd, text, len);

	MUST(done >= 0);
	for (ssize_t at = 0; at < done; at++)
		text[at] = text[at] ?: '~';
	printf("read '%.*s'\n", (int)done, text);
}

void show_file(const char *path)
{
	int fd = open(path, O_RDONLY);

	printf("%s: ", path);
	show_read(fd, 200);
	MUST(close(fd) == 0);
}

void await(pid_t child)
{
	int status;

	MUST(child > 0 && TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child && status == 0);
}

static int finished[2];

FILE *other_shell(void)
{
	MUST(pipe(finished) == 0);
	return popen("exec env -u LD_PRELOAD sh", "w");
}

void run_in(FILE *shell, const char *command)
{
	char byte;

	fprintf(shell, "%s; echo >&%d\n", command, finished[1]);
	MUST(fflush(shell) == 0 && read(finished[0], &byte, 1) == 1);
}

int main(int argc, char **argv)
{
	setvbuf(stdout, NULL, _IONBF, 0);
	for (size_t n = 0; n < case_count; n++) {
		if (argc == 1) {
			puts(cases[n].name);
		} else if (!strcmp(argv[1], cases[n].name)) {
			cases[n].run();
			return 0;
		}
	}
	return argc > 1;
}
