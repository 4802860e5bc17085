/* Calls the emitted launcher once, with stand-ins for the little of Python that it uses.
 *
 * Standard input has the number of operands, then for each its size, the offset of its address, and its bytes. The pool
 * comes first, then the program, in which kernels are numbered, then the constants. Standard output gets them all back. */
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KERNEL_TAG 0x7E57

extern intptr_t kernels[]; /* the launcher is the first */

/* An object is a pointer to its contents: a number, some bytes, or a tuple's items, which end in NULL. */
long long PyLong_AsLongLong(int64_t *number) { return *number; }
void *PyBytes_AsString(void *bytes) { return bytes; }
void *PyTuple_GetItem(void **tuple, intptr_t index) { return tuple[index]; }
intptr_t PyTuple_Size(void **tuple) { return *tuple ? 1 + PyTuple_Size(tuple + 1) : 0; }
void *PyBytes_FromStringAndSize(char *text, intptr_t size) { abort(); }
void *PyErr_NoMemory(void) { abort(); }
void *PyEval_SaveThread(void) { return NULL; }
void PyEval_RestoreThread(void *state) {}
intptr_t PyLong_FromLongLong(long long status) { return status; }
void *PyMem_RawMalloc(size_t size) { return malloc(size); }
void PyMem_RawFree(void *memory) { free(memory); }
int PyThread_acquire_lock(sem_t *lock, int wait) { return !sem_wait(lock); }
void PyThread_release_lock(sem_t *lock) { sem_post(lock); }
int restride_yield(void) { return sched_yield(); }

sem_t *PyThread_allocate_lock(void) {
    sem_t *lock = malloc(sizeof *lock);
    sem_init(lock, 0, 1);
    return lock;
}

int PyThread_start_new_thread(void *(*run)(void *), void *argument) {
    pthread_t thread;
    return pthread_create(&thread, NULL, run, argument);
}

static int64_t word(void) {
    int64_t value;
    return fread(&value, sizeof value, 1, stdin) ? value : (abort(), 0);
}

int main(void) {
    struct { int64_t address, start, size; } arrays[16];
    int64_t count = word();
    for (int k = 0; k < count; k++) {
        int64_t size = word(), offset = word();
        char *start = aligned_alloc(64, size / 64 * 64 + 64);
        arrays[k].start = (int64_t)start, arrays[k].address = arrays[k].start + offset;
        arrays[k].size = size;
        if (fread(start, 1, size, stdin) != (size_t)size) abort();
    }
    int64_t *program = (int64_t *)arrays[1].start;
    for (int64_t *at = program; at < program + arrays[1].size / 8; at++)
        if (*at >> 48 == KERNEL_TAG) *at = kernels[(uint16_t)*at];
    program[0] = arrays[0].address;
    void *fields[16][4], *buffers[16] = {0};
    for (int k = 3; k < count; k++)
        buffers[k - 3] = memcpy(fields[k], (void *[]){&arrays[k].address, &arrays[k].start, &arrays[k].size, NULL}, 32);
    void *arguments[] = {program, (void *)arrays[2].start, buffers, NULL};
    intptr_t status = ((intptr_t(*)(void *, void *, int64_t))kernels[0])(NULL, arguments, 4);
    for (int k = 0; k < count; k++) fwrite((void *)arrays[k].start, 1, arrays[k].size, stdout);
    return status;
}
