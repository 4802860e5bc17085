/* Runs one program with the emitted runner and thread pool, with stand-ins for the locks and threads of Python's.
 *
 * Standard input has the number of buffers, then for each its size, the offset of its address, and its bytes. The
 * program comes first, with an empty table of kernels, then the constants, and then the arrays. Standard output gets
 * the runner's answer, and then all the buffers back. */
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern int64_t (*run)(void *program, void *context, void **arrays, void *constants);
extern int64_t parallel_for, kernel_table, kernel_count, kernels[];

int PyThread_acquire_lock(sem_t *lock, int wait) { return !sem_wait(lock); }
void PyThread_release_lock(sem_t *lock) { sem_post(lock); }
int restride_yield(void) { return sched_yield(); }

sem_t *PyThread_allocate_lock(void) {
    sem_t *lock = malloc(sizeof *lock);
    sem_init(lock, 0, 1);
    return lock;
}

int PyThread_start_new_thread(void *(*function)(void *), void *argument) {
    pthread_t thread;
    return pthread_create(&thread, NULL, function, argument);
}

static int64_t word(void) {
    int64_t value;
    return fread(&value, sizeof value, 1, stdin) ? value : (abort(), 0);
}

int main(void) {
    static _Alignas(64) int64_t pool[8 * 3];
    char *starts[64];
    void *addresses[64];
    int64_t sizes[64], count = word();
    for (int k = 0; k < count; k++) {
        sizes[k] = word();
        starts[k] = aligned_alloc(64, sizes[k] / 64 * 64 + 64);
        addresses[k] = starts[k] + word();
        if (fread(starts[k], 1, sizes[k], stdin) != (size_t)sizes[k]) abort();
    }
    memcpy(starts[0] + 8 * kernel_table, kernels, 8 * kernel_count);
    pool[0] = 3, pool[1] = parallel_for, pool[2] = (int64_t)pool;
    int64_t status = run(starts[0], pool, addresses + 2, starts[1]);
    fwrite(&status, sizeof status, 1, stdout);
    for (int k = 0; k < count; k++) fwrite(starts[k], 1, sizes[k], stdout);
    return 0;
}
