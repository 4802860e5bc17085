/* Calls one exported function under awkward conditions: between guard pages, on a small stack, in a strange
 * floating-point mode, and with no malloc if there is scratch memory.
 *
 * Standard input has a `struct request`. Then come the regions, each as its size, whether it is writable, and its bytes.
 * Last come the arguments, each as a region and an offset; the region -1 is a null pointer. Standard output gets the
 * function's answer, the number of calls of parallel_for, the size that the header gives each buffer, and the regions. */
#include <limits.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_ARGUMENTS 32
#define MAX_THREADS 256
#define STACK_BYTES (PTHREAD_STACK_MIN > 48 << 10 ? PTHREAD_STACK_MIN : 48 << 10)

typedef void task_function(void *argument, int index);

struct context {
    int threads;
    void (*parallel_for)(void *pool, int count, task_function *task, void *argument);
    void *pool, *scratch;
};

static struct request {
    int64_t has_context, threads, has_parallel_for, has_scratch, malloc_fails, extent, regions, arguments;
} request;

/* These three come from a file that includes the header. */
extern int call(const void *context, void **arguments, int64_t extent);
extern void find_sizes(int64_t *sizes, int64_t extent);
extern const int64_t scratch_bytes;

static void *arguments[MAX_ARGUMENTS];
static int64_t answer, parallel_calls;
static _Thread_local int is_in_export, allocations;

void *__real_malloc(size_t size);
void __real_free(void *memory);

void *__wrap_malloc(size_t size) {
    if (!is_in_export) return __real_malloc(size);
    if (request.has_scratch) abort();
    if (request.malloc_fails) return NULL;
    allocations++;
    return memset(__real_malloc(size), 0xA5, size);
}

void __wrap_free(void *memory) {
    allocations -= is_in_export;
    __real_free(memory);
}

/* The strange mode rounds upwards and flushes subnormals. */
#ifdef __x86_64__
#define STRANGE_MODE 0xDFC0
static void set_mode(unsigned mode) { __builtin_ia32_ldmxcsr(mode); }
static unsigned get_mode(void) { return __builtin_ia32_stmxcsr() & ~0x3Fu; }
#else
#define STRANGE_MODE 0x1400000
static void set_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static uint64_t get_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
#endif

static pthread_t start_thread(void *(*function)(void *), void *argument) {
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setguardsize(&attributes, 1 << 20);
    if (pthread_create(&thread, &attributes, function, argument)) abort();
    return thread;
}

struct job {
    task_function *task;
    void *argument;
    int index;
};

static void *work(void *argument) {
    struct job *job = argument;
    set_mode(STRANGE_MODE);
    job->task(job->argument, job->index);
    if (get_mode() != STRANGE_MODE) abort();
    return NULL;
}

static void parallel_for(void *pool, int count, task_function *task, void *argument) {
    static struct job jobs[MAX_THREADS];
    static pthread_t threads[MAX_THREADS];
    if (pool != &request || count > request.threads) abort();
    is_in_export = 0;
    parallel_calls++;
    for (int k = 0; k < count; k++) {
        jobs[k] = (struct job){task, argument, k};
        threads[k] = start_thread(work, &jobs[k]);
    }
    for (int k = 0; k < count; k++) pthread_join(threads[k], NULL);
    is_in_export = 1;
}

/* Returns memory that ends at a guard page, and that starts at one too if its size is whole pages. */
static char *guarded(size_t size) {
    size_t page = sysconf(_SC_PAGESIZE), body = (size + page - 1) / page * page;
    char *start = mmap(NULL, body + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || (body && mprotect(start + page, body, PROT_READ | PROT_WRITE))) abort();
    return start + page + body - size;
}

static void *call_export(void *unused) {
    struct context context = {request.threads, request.has_parallel_for ? parallel_for : NULL, &request, NULL};
    if (request.has_scratch) {
        size_t size = (request.threads > 0 ? request.threads : 0) * scratch_bytes;
        context.scratch = memset(guarded(size), 0xA5, size);
    }
    set_mode(STRANGE_MODE);
    is_in_export = 1;
    answer = call(request.has_context ? &context : NULL, arguments, request.extent);
    is_in_export = 0;
    if (get_mode() != STRANGE_MODE || allocations) abort();
    return unused;
}

static void read_into(void *memory, size_t size) {
    if (fread(memory, 1, size, stdin) != size) abort();
}

int main(void) {
    char *regions[MAX_ARGUMENTS];
    int64_t region_sizes[MAX_ARGUMENTS], sizes[MAX_ARGUMENTS] = {0}, pair[2];
    read_into(&request, sizeof request);
    for (int k = 0; k < request.regions; k++) {
        read_into(pair, sizeof pair);
        region_sizes[k] = pair[0];
        regions[k] = guarded(pair[0]);
        read_into(regions[k], pair[0]);
        if (pair[0] && !pair[1] && mprotect(regions[k], pair[0], PROT_READ)) abort();
    }
    for (int k = 0; k < request.arguments; k++) {
        read_into(pair, sizeof pair);
        arguments[k] = pair[0] < 0 ? NULL : regions[pair[0]] + pair[1];
    }
    pthread_join(start_thread(call_export, NULL), NULL);
    if (!answer) find_sizes(sizes, request.extent);
    fwrite(&answer, sizeof answer, 1, stdout);
    fwrite(&parallel_calls, sizeof parallel_calls, 1, stdout);
    fwrite(sizes, sizeof *sizes, request.arguments, stdout);
    for (int k = 0; k < request.regions; k++) fwrite(regions[k], 1, region_sizes[k], stdout);
    return 0;
}
