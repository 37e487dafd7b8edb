/* Runs a command without a terminal as sshd does: in a session of its own, behind pipes.
 *
 * When the client goes, the agent kills only this process. The command then loses its pipes and gets no
 * signal, so a server that it has put in the background lives on. */
#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>

#include "system.h"

enum { READING, WRITING };

static char buffer[1 << 18];

static void widen(int pipe) {
    SYSTEM(fcntl, pipe, F_SETPIPE_SZ, sizeof buffer);
}

static _Noreturn void become(char **command, char **environment, int output, int errors) {
    SYSTEM(setsid, 0);
    SYSTEM(dup3, output, OUTPUT);
    SYSTEM(dup3, errors, ERRORS);
    SYSTEM(execve, command[0], command, environment);
    fail("The action has no /bin/sh, so only sftp, scp and forwarded ports work.\n", 127);
}

/* Returns once all who could write have closed both pipes. */
static void pass_on(int output, int errors) {
    struct pollfd pipes[] = {{output, POLLIN, 0}, {errors, POLLIN, 0}};
    const int targets[] = {OUTPUT, ERRORS};
    while (pipes[0].fd >= 0 || pipes[1].fd >= 0) {
        if (SYSTEM(ppoll, pipes, 2) <= 0)
            continue;
        for (int index = 0; index < 2; index++) {
            if (!pipes[index].revents)
                continue;
            long size = SYSTEM(read, pipes[index].fd, buffer, sizeof buffer);
            if (size <= 0 || !write_all(targets[index], buffer, size)) {
                SYSTEM(close, pipes[index].fd);
                pipes[index].fd = -1;
            }
        }
    }
}

int run_session(char **command, char **environment) {
    int output[2];
    int errors[2];
    bool has_pipes = SYSTEM(pipe2, output, O_CLOEXEC) == 0 && SYSTEM(pipe2, errors, O_CLOEXEC) == 0;
    long child = has_pipes ? fork_process() : -1;
    if (child < 0)
        fail("The action cannot start another process; see its limits.\n", 126);
    if (child == 0)
        become(command, environment, output[WRITING], errors[WRITING]);
    SYSTEM(close, INPUT);
    SYSTEM(close, output[WRITING]);
    SYSTEM(close, errors[WRITING]);
    widen(output[READING]);
    pass_on(output[READING], errors[READING]);
    int status = 0;
    SYSTEM(wait4, child, &status);
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}
