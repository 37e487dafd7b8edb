#include "system.h"

#include <errno.h>
#include <signal.h>

#if defined(__x86_64__)

__asm__(".globl _start\n"
        "_start:\n"
        "  mov %rsp, %rdi\n"
        "  and $-16, %rsp\n"
        "  call begin\n");

long system_call(long number, long a, long b, long c, long d, long e) {
    register long fourth __asm__("r10") = d;
    register long fifth __asm__("r8") = e;
    long result;
    __asm__ volatile("syscall"
                     : "=a"(result)
                     : "a"(number), "D"(a), "S"(b), "d"(c), "r"(fourth), "r"(fifth)
                     : "rcx", "r11", "memory");
    return result;
}

#elif defined(__aarch64__)

__asm__(".globl _start\n"
        "_start:\n"
        "  mov x0, sp\n"
        "  bl begin\n");

long system_call(long number, long a, long b, long c, long d, long e) {
    register long call __asm__("x8") = number;
    register long first __asm__("x0") = a;
    register long second __asm__("x1") = b;
    register long third __asm__("x2") = c;
    register long fourth __asm__("x3") = d;
    register long fifth __asm__("x4") = e;
    __asm__ volatile("svc 0"
                     : "+r"(first)
                     : "r"(call), "r"(second), "r"(third), "r"(fourth), "r"(fifth)
                     : "memory");
    return first;
}

#endif

/* The stack has the count of the arguments, those, a null, and the environment. */
__attribute__((used)) _Noreturn void begin(long *stack) {
    long count = stack[0];
    char **words = (char **)(stack + 1);
    if (count == 2 && same_text(words[1], "calls"))
        quit(serve_calls());
    if (count == 2 && same_text(words[1], "forward"))
        quit(forward_connection());
    if (count > 2 && same_text(words[1], "session"))
        quit(run_session(words + 2, words + count + 1));
    fail("This program is started by rayfleet, for SSH.\n", 2);
}

static bool move_all(long call, int descriptor, const char *data, size_t size) {
    while (size > 0) {
        long moved = system_call(call, descriptor, (long)data, size, 0, 0);
        if (moved == -EINTR)
            continue;
        if (moved <= 0)
            return false;
        data += moved;
        size -= moved;
    }
    return true;
}

bool read_all(int descriptor, void *data, size_t size) {
    return move_all(SYS_read, descriptor, data, size);
}

bool write_all(int descriptor, const void *data, size_t size) {
    return move_all(SYS_write, descriptor, data, size);
}

bool same_text(const char *one, const char *other) {
    while (*one && *one == *other) {
        one++;
        other++;
    }
    return *one == *other;
}

long fork_process(void) {
    return SYSTEM(clone, SIGCHLD);
}

_Noreturn void quit(int code) {
    for (;;)
        SYSTEM(exit_group, code);
}

_Noreturn void fail(const char *message, int code) {
    size_t size = 0;
    while (message[size])
        size++;
    write_all(ERRORS, message, size);
    quit(code);
}
