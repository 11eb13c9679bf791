/*
 * confine landlock|landlock-as-root|seccomp|fatal-seccomp PROGRAM ARG...
 *
 * Runs PROGRAM under a restriction that forbids removing files.
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/landlock.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static int landlock(void)
{
	struct landlock_ruleset_attr rights = { .handled_access_fs = LANDLOCK_ACCESS_FS_REMOVE_FILE };

	return syscall(SYS_landlock_restrict_self, syscall(SYS_landlock_create_ruleset, &rights, sizeof(rights), 0), 0);
}

/* `also_fatal` is a system call that kills the process, and that only the library would make. */
static int seccomp(unsigned also_fatal)
{
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, also_fatal, 3, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_unlinkat, 1, 0),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EACCES),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
	};

	return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ sizeof(code) / sizeof(*code), code });
}

int main(int argc, char **argv)
{
	if (argc < 3 || (strcmp(argv[1], "landlock-as-root") && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
		errx(2, "cannot begin");
	if (strstr(argv[1], "landlock") ? landlock() : seccomp(strstr(argv[1], "fatal") ? SYS_prctl : -1))
		err(77, "%s", argv[1]);
	execvp(argv[2], argv + 2);
	err(2, "%s", argv[2]);
}
