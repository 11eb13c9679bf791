/*
 * The cases of tests/e2e/run.sh. Each runs in a process and an empty directory of its own, and
 * prints what it sees. The output must be the same on a plain directory as under `wappa run`.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define CASE(name) \
	static void case_##name(void); \
	__attribute__((constructor)) static void add_##name(void) { add_case(#name, case_##name); } \
	static void case_##name(void)

/* Prints a call with its result and errno, which a call that succeeds must leave alone. */
#define SHOW(call) (errno = 0, show(#call, (long)(call)))

/*
 * Fails the case unless the condition holds. It prints nothing on success, so threads and children
 * may use it.
 */
#define MUST(condition) ((condition) ? (void)0 : give_up(__FILE__, __LINE__, #condition))

/* Under `wappa run` the descriptor must be a placeholder, or the case would test only the kernel. */
#define MUST_BE_DIRECT(fd) MUST(is_placeholder(fd) == is_under_wappa_run())

void add_case(const char *name, void (*run)(void));
void show(const char *call, long result);
_Noreturn void give_up(const char *file, int line, const char *condition);

/* A system call that does not go through libc. It returns minus the errno. */
long raw(long number, long a, long b, long c, long d, long e);
bool is_placeholder(int fd);
bool is_under_wappa_run(void);

/*
 * Creates a file with this text, and returns a direct descriptor for reading and writing,
 * positioned at the end.
 */
int fresh(const char *path, const char *text);
void put(int fd, const char *text);
void show_read(int fd, size_t len);
void show_file(const char *path);
void await(pid_t child);

/*
 * Starts a shell without the library. Starting it promotes every open file, but later running a
 * command in it does not.
 */
FILE *other_shell(void);
void run_in(FILE *shell, const char *command);

/* The same file, by a path that the library leaves to the kernel. */
#define BY_KERNEL(path) ("/proc/self/cwd/" path)

/* Runs the statements in a child of fork, and waits for it. */
#define IN_CHILD(...) \
	do { \
		pid_t child_ = fork(); \
		if (child_ == 0) { \
			__VA_ARGS__; \
			_exit(0); \
		} \
		await(child_); \
	} while (0)
