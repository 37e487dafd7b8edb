/* The little that the deputy needs of a C library. It links none, so that it runs in any image. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/syscall.h>

enum { INPUT, OUTPUT, ERRORS };

/* Returns the kernel's own result, in which an error is its number, negated. */
long system_call(long number, long a, long b, long c, long d, long e);

#define FIRST_SIX(number, a, b, c, d, e, ...) number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e)
#define SYSTEM(name, ...) system_call(FIRST_SIX(SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0))

/* Both return false if the other end has gone first. */
bool read_all(int descriptor, void *data, size_t size);
bool write_all(int descriptor, const void *data, size_t size);

bool same_text(const char *one, const char *other);
long fork_process(void);
_Noreturn void quit(int code);
_Noreturn void fail(const char *message, int code);

/* What the deputy can be started for. Each returns its exit code. */
int serve_calls(void);
int forward_connection(void);
int run_session(char **command, char **environment);
