/* Built several times over, stripped, under the names of the GPU runtimes' libraries. No GPU is involved: a kernel
 * is a time at which it ends. The exported names are the real ones, and their arguments are not. */
#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

static volatile double queue_drains_at;

static double seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* It keeps a stopwatch on its stack, which must not pass for a computation. */
static void drain(void) {
    volatile double began = seconds(), waited = 0;
    while (began + waited < queue_drains_at) waited = seconds() - began;
}

static void translate(double length) {
    volatile unsigned long state = 88172645463325252UL;
    for (double until = seconds() + length; seconds() < until;)
        for (int round = 0; round < 5000; round++) state ^= state << 13, state ^= state >> 7, state ^= state << 17;
}

/* As a real launch does, it goes deeper than a wait, and leaves a sequence number there. */
void cuLaunchKernel(double length) {
    static long launches;
    volatile long packet[2048];
    for (int word = 0; word < 16; word++) packet[word] = ++launches;
    queue_drains_at = seconds() + length;
}

void cuStreamSynchronize(void) { drain(), getpid(); }
void cuModuleLoadData(double length) { translate(length), getpid(); }

void run_native_loop(double length, void (*launch)(double), void (*synchronise)(void)) {
    for (double until = seconds() + length; seconds() < until;) launch(0.03), translate(0.01), synchronise();
}

typedef struct { char name[16]; struct pollfd file; int period_ms; } Service;

static void *serve(void *argument) {
    Service *service = argument;
    if (service->name[0]) prctl(PR_SET_NAME, service->name);
    for (;;) service->period_ms ? poll(&service->file, 1, service->period_ms) : sched_yield();
}

/* A thread of this library that polls a descriptor, or with no period, spins. */
void start_service(const char *name, int descriptor, int period_ms) {
    pthread_t thread;
    Service *service = calloc(1, sizeof(Service));
    strncpy(service->name, name, sizeof service->name - 1);
    service->file = (struct pollfd){descriptor, POLLIN}, service->period_ms = period_ms;
    pthread_create(&thread, NULL, serve, service);
}
