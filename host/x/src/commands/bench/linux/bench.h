/* What the programs of Linux's side of `./x.py bench` share. */
#include <arpa/inet.h>
#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MESSAGE_BYTES = 32 };
#define SERVICE_PORT "7100"

/* Signs to the instruction counter, counter.c. */
enum { START, SEND, RECEIVE, SEND_COMPLETION, RECEIVE_COMPLETION, KEEP, PHASE };
#define MARK(mark) __asm__ volatile("nopl %c0(%%rax)" ::"i"(0x49420000 + (mark)) : "memory")
#define COUNTED(part, call) ({ MARK(START); int outcome = (call); MARK(part); outcome; })

#define CHECK(condition) \
    ((condition) ? (void)0 : (printf("app: failed: %s (%s)\n", #condition, strerror(errno)), exit(1)))

static inline long long now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
}

static inline int serve(int type, int port)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    int server = socket(AF_INET, type, 0);
    CHECK(!bind(server, (struct sockaddr *)&address, sizeof address));
    CHECK(type == SOCK_DGRAM || !listen(server, 1));
    puts("bench: ready");
    return server;
}
