// A sink for PyPTO's logger. It keeps the messages in which the runtime describes a launch's
// stitches, which the stock sink cuts short, and it ends the process once it has them all.
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

namespace {
const int MACHINE = 3;  // of PyPTO's LogModule
const char *const KEPT[] = {
    "func %d %s.", "Param %d", "workspaceSize=", "Finish build a new", "ErrCode"};

FILE *out;
int most_bodies;
bool ends_early;
long steps;  // how far the control CPU has come

void end(const char *last_line) {
    fprintf(out, "\f%s", last_line);
    fflush(out);
    if (ends_early) _exit(0);
}

// A stitch with too many bodies overruns an array as it is submitted, so they are counted first.
// A body is allocated and then stitched, and the stitch before it may be submitted at either step.
void count_bodies(const char *format) {
    static int bodies, allocated, stitching;
    bool allocates = strstr(format, "lloc one func"), stitches = strstr(format, "Root stitch");
    if (allocates || stitches) {
        bodies += stitching;
        stitching = stitches && allocated;
        allocated = allocates;
        if (bodies > most_bodies) end("overflow");
    }
    if (strstr(format, "Finish build a new")) bodies = 0;
}

// The host's schedulers only spin, so they sleep unless the control CPU seems to wait for them.
void sleep_while_the_control_cpu_advances() {
    for (long seen = -1; seen != __atomic_load_n(&steps, __ATOMIC_RELAXED);) {
        seen = __atomic_load_n(&steps, __ATOMIC_RELAXED);
        for (clock_t since = clock(); clock() - since < CLOCKS_PER_SEC / 20;) usleep(5000);
    }
}
}  // namespace

extern "C" void open_log(const char *path, int most_bodies_in_a_stitch, bool end_early) {
    out = fopen(path, "w");
    most_bodies = most_bodies_in_a_stitch;
    ends_early = end_early;
}

extern "C" int is_enabled(int, int, int module) { return module == MACHINE; }

extern "C" void record(int, int, const char *format, ...) {
    if (strstr(format, "Schedule run start") && ends_early) sleep_while_the_control_cpu_advances();
    if (strstr(format, "end control flow")) end("end");
    count_bodies(format);
    __atomic_fetch_add(&steps, 1, __ATOMIC_RELAXED);
    for (const char *kept : KEPT) {
        if (!strstr(format, kept)) continue;
        va_list values;
        va_start(values, format);
        flockfile(out);
        fputc('\f', out);
        vfprintf(out, format, values);
        funlockfile(out);
        va_end(values);
    }
}
