/* Makes system calls for the agent, so that the kernel judges them as the action's own.
 * calls.py writes the requests and reads the replies. */
#include <errno.h>
#include <sys/stat.h>
#include <sys/statfs.h>

#include "system.h"

#define ARGUMENTS 5
#define BUFFER_BYTES (1 << 20)

enum kind { NUMBER, OFFSET_IN_GIVEN, ANSWER };
enum answer { NOTHING, COUNTED_BYTES, FILE_STATUS, DISK_STATUS };

struct request {
    char name[16];
    int64_t values[ARGUMENTS];
    uint8_t kinds[8];
    uint64_t given_bytes; /* which follow */
};

struct reply {
    int64_t result;
    uint64_t answer_bytes; /* which follow */
};

struct call {
    const char *name;
    long number;
    enum answer answer;
};

#define CALL(name, answer) {#name, SYS_##name, answer}
static const struct call CALLS[] = {
    CALL(close, NOTHING),
    CALL(fchmod, NOTHING),
    CALL(fchmodat, NOTHING),
    CALL(fchownat, NOTHING),
    CALL(fstatfs, DISK_STATUS),
    CALL(fsync, NOTHING),
    CALL(ftruncate, NOTHING),
    CALL(getdents64, COUNTED_BYTES),
    CALL(kill, NOTHING),
    CALL(linkat, NOTHING),
    CALL(mkdirat, NOTHING),
    CALL(newfstatat, FILE_STATUS),
    CALL(openat, NOTHING),
    CALL(pread64, COUNTED_BYTES),
    CALL(pwrite64, NOTHING),
    CALL(readlinkat, COUNTED_BYTES),
    CALL(renameat, NOTHING),
    CALL(statfs, DISK_STATUS),
    CALL(symlinkat, NOTHING),
    CALL(truncate, NOTHING),
    CALL(unlinkat, NOTHING),
    CALL(utimensat, NOTHING),
};

static _Alignas(8) char given[BUFFER_BYTES];

/* One piece, so that a reply takes one write. */
static struct {
    struct reply reply;
    union {
        char bytes[BUFFER_BYTES];
        struct stat file;
        int64_t numbers[7];
    };
} outgoing;

static const struct call *call_named(const char *name) {
    for (size_t index = 0; index < sizeof CALLS / sizeof *CALLS; index++)
        if (same_text(CALLS[index].name, name))
            return &CALLS[index];
    return NULL;
}

static long argument(const struct request *request, int index) {
    switch (request->kinds[index]) {
    case OFFSET_IN_GIVEN:
        return (long)given + request->values[index];
    case ANSWER:
        return (long)outgoing.bytes;
    default:
        return request->values[index];
    }
}

/* Each architecture lays `struct stat` out in its own way, so it is sent as plain numbers. */
static size_t flatten_file_status(void) {
    const struct stat *file = &outgoing.file;
    int64_t numbers[] = {
        file->st_mode, file->st_nlink,       file->st_uid,         file->st_gid,
        file->st_size, file->st_atim.tv_sec, file->st_mtim.tv_sec,
    };
    for (size_t index = 0; index < sizeof numbers / sizeof *numbers; index++)
        outgoing.numbers[index] = numbers[index];
    return sizeof numbers;
}

static size_t answer_bytes(enum answer answer, long result) {
    switch (result < 0 ? NOTHING : answer) {
    case COUNTED_BYTES:
        return result;
    case FILE_STATUS:
        return flatten_file_status();
    case DISK_STATUS:
        return sizeof(struct statfs);
    default:
        return 0;
    }
}

static struct reply carry_out(const struct request *request) {
    const struct call *call = call_named(request->name);
    if (!call)
        return (struct reply){-ENOSYS, 0};
    long result = system_call(call->number, argument(request, 0), argument(request, 1), argument(request, 2),
                              argument(request, 3), argument(request, 4));
    return (struct reply){result, answer_bytes(call->answer, result)};
}

int serve_calls(void) {
    static struct request request;
    while (read_all(INPUT, &request, sizeof request)) {
        if (request.given_bytes > sizeof given || !read_all(INPUT, given, request.given_bytes))
            return 1;
        outgoing.reply = carry_out(&request);
        if (!write_all(OUTPUT, &outgoing, sizeof outgoing.reply + outgoing.reply.answer_bytes))
            return 1;
    }
    return 0;
}
