/* For AddressSanitizer: it uses files, and then makes one mistake, or leaks if it has no argument. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	char *volatile text = calloc(1, 8);
	int fd = open("f", O_RDWR | O_CREAT, 0644);

	if (write(fd, "0123456789", 10) != 10 || pread(fd, text, argc > 1 ? atoi(argv[1]) : 4, 0) < 0)
		return 2;
	puts(text);
	text = NULL;
	return fflush(stdout);
}
