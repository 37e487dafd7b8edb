/* Carries one connection from inside the action's network, where its `localhost` is.
 *
 * Both ways it speaks in frames of a length and that many bytes, and an empty frame ends a direction.
 * The agent's first frames are addresses. Each is answered with 0, or with the error that it met. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include "system.h"

static struct {
    uint32_t size;
    char bytes[1 << 18];
} frame;

static bool read_frame(void) {
    return read_all(INPUT, &frame.size, sizeof frame.size) && frame.size <= sizeof frame.bytes &&
           read_all(INPUT, frame.bytes, frame.size);
}

static long connect_to_address_in_frame(void) {
    const struct sockaddr *address = (const struct sockaddr *)frame.bytes;
    long peer = SYSTEM(socket, address->sa_family, SOCK_STREAM);
    if (peer < 0)
        return peer;
    long result = SYSTEM(connect, peer, address, frame.size);
    if (result < 0) {
        SYSTEM(close, peer);
        return result;
    }
    int on = 1;
    SYSTEM(setsockopt, peer, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    return peer;
}

static long connect_to_any(void) {
    while (read_frame()) {
        long peer = connect_to_address_in_frame();
        uint32_t error = peer < 0 ? -peer : 0;
        if (write_all(OUTPUT, &error, sizeof error) && peer >= 0)
            return peer;
    }
    return -1;
}

static void pass_on_from(int peer) {
    do {
        long size = SYSTEM(read, peer, frame.bytes, sizeof frame.bytes);
        frame.size = size > 0 ? size : 0;
    } while (write_all(OUTPUT, &frame, sizeof frame.size + frame.size) && frame.size > 0);
}

static bool send_frame(int peer) {
    for (uint32_t sent = 0; sent < frame.size;) {
        /* Without the flag, a peer that has closed would end this process before its last words are read. */
        long size = SYSTEM(sendto, peer, frame.bytes + sent, frame.size - sent, MSG_NOSIGNAL);
        if (size < 0)
            return false;
        sent += size;
    }
    return true;
}

int forward_connection(void) {
    long peer = connect_to_any();
    long reader = peer < 0 ? -1 : fork_process();
    if (reader < 0)
        return 1;
    if (reader == 0) {
        SYSTEM(prctl, PR_SET_PDEATHSIG, SIGKILL);
        pass_on_from(peer);
        return 0;
    }
    bool is_heard = true;
    while (is_heard && read_frame()) {
        if (frame.size == 0)
            SYSTEM(shutdown, peer, SHUT_WR);
        is_heard = send_frame(peer);
    }
    if (is_heard) /* the agent has hung up */
        SYSTEM(kill, reader, SIGKILL);
    SYSTEM(wait4, reader);
    return 0;
}
