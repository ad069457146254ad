/* A plugin for QEMU 11.1 or later that counts the instructions of a guest with one processor, into
 * a file that counter.rs reads. Arguments: log=PATH, and profile=on.
 *
 * A guest puts a mark in the log with `nopl 0x494200NN(%rax)`, which is not itself counted. */
#include <fcntl.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Debian ships no header for the plugin interface. */
struct block;
struct instruction;
struct scoreboard;
struct cell { struct scoreboard *board; size_t offset; };
typedef void callback(unsigned processor, void *argument);
enum { NO_REGISTERS = 0, ADD = 0 };
int qemu_plugin_version = 7;
struct scoreboard *qemu_plugin_scoreboard_new(size_t);
uint64_t qemu_plugin_u64_get(struct cell, unsigned);
size_t qemu_plugin_tb_n_insns(const struct block *);
struct instruction *qemu_plugin_tb_get_insn(const struct block *, size_t);
size_t qemu_plugin_insn_data(const struct instruction *, void *, size_t);
uint64_t qemu_plugin_insn_vaddr(const struct instruction *);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t, void (*)(struct block *, void *), void *);
void qemu_plugin_register_vcpu_idle_cb(uint64_t, callback *, void *);
void qemu_plugin_register_vcpu_insn_exec_cb(struct instruction *, callback *, int, void *);
void qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(struct instruction *, int, struct cell, uint64_t);

enum mark { START, SEND, RECEIVE, SEND_COMPLETION, RECEIVE_COMPLETION, KEEP, PHASE };
enum { MARKS_MAX = 1 << 16, PHASES_MAX = 8, CODE_START = 32 << 20, CODE_BYTES = 4 << 20 };

static struct {
    uint64_t total; /* As of the guest's last halt. */
    uint64_t marks;
    struct { uint64_t mark, total; } log[MARKS_MAX];
    uint64_t profile[PHASES_MAX][CODE_BYTES]; /* By the firmware's addresses. */
} *out;
static struct cell total;
static bool profiling, between_calls;
static unsigned phase;

static void on_halt(unsigned processor, void *unused)
{
    (void)unused;
    out->total = qemu_plugin_u64_get(total, processor);
}

static void on_mark(unsigned processor, void *argument)
{
    enum mark mark = (uintptr_t)argument;
    if (mark == PHASE)
        phase++;
    else
        between_calls = mark != START;
    if (out->marks < MARKS_MAX) {
        out->log[out->marks].mark = mark;
        out->log[out->marks].total = qemu_plugin_u64_get(total, processor);
        __atomic_add_fetch(&out->marks, 1, __ATOMIC_RELEASE);
    }
}

static void on_instruction(unsigned processor, void *offset)
{
    (void)processor;
    if (!between_calls && phase < PHASES_MAX)
        out->profile[phase][(uintptr_t)offset]++;
}

static void on_translation(struct block *block, void *unused)
{
    (void)unused;
    for (size_t index = 0; index < qemu_plugin_tb_n_insns(block); index++) {
        struct instruction *instruction = qemu_plugin_tb_get_insn(block, index);
        uint8_t code[8];
        if (qemu_plugin_insn_data(instruction, code, sizeof code) == 7 &&
            !memcmp(code, "\x0f\x1f\x80", 3) && !memcmp(code + 4, "\x00\x42\x49", 3)) {
            qemu_plugin_register_vcpu_insn_exec_cb(instruction, on_mark, NO_REGISTERS, (void *)(uintptr_t)code[3]);
            continue;
        }
        qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(instruction, ADD, total, 1);
        uintptr_t offset = qemu_plugin_insn_vaddr(instruction) - CODE_START;
        if (profiling && offset < CODE_BYTES)
            qemu_plugin_register_vcpu_insn_exec_cb(instruction, on_instruction, NO_REGISTERS, (void *)offset);
    }
}

int qemu_plugin_install(uint64_t id, const void *about, int count, char **arguments)
{
    (void)about;
    int file = -1;
    for (int index = 0; index < count; index++) {
        if (!strncmp(arguments[index], "log=", 4))
            file = open(arguments[index] + 4, O_RDWR);
        profiling |= !strcmp(arguments[index], "profile=on");
    }
    if (file < 0 || ftruncate(file, sizeof *out))
        return -1;
    out = mmap(NULL, sizeof *out, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (out == MAP_FAILED)
        return -1;
    total.board = qemu_plugin_scoreboard_new(sizeof(uint64_t));
    qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation, NULL);
    qemu_plugin_register_vcpu_idle_cb(id, on_halt, NULL);
    return 0;
}
