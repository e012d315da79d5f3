/* A stand-in for libnvidia-ml.so.1. Every call looks its answer up in the file that NVML_STAND_IN names.
 *
 * A line is "DEVICE KEY VALUE". DEVICE is -1 for the driver, N for a card, and 100 * (N + 1) + I for its MIG slice I.
 * A key that is missing is "not supported". A value of "!N" is error N, "!block" never returns and "!crash" aborts.
 * The key "all" gives one such value for every call about a device. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, DRIVER = -1, LINE = 4096 };
typedef unsigned long long u64;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned pid; u64 time; unsigned sm, memory, encoder, decoder; } Sample;
typedef struct { char legacy_id[16]; unsigned domain, bus, device; } Pci;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory;

typedef struct { unsigned id, scope; long long time, latency; int type, status; u64 value; } Field;
enum { PCIE_RECEIVED = 198, TYPE_U64 = 3 };

/* LISTS is the version of the process lists that it has. */
#define PASTE(kind, version) nvmlDeviceGet##kind##RunningProcesses##version
#define LIST(kind, version) PASTE(kind, version)
/* A handle must not be null. */
#define HANDLE(device) ((void *)(intptr_t)((device) + 1000))
#define DEVICE(handle) ((int)(intptr_t)(handle) - 1000)
#define LOOK_UP(device, key) char value[LINE]; int status = look_up(device, key, value); if (status) return status

static int look_up(int device, const char *key, char *value) {
    char line[LINE], name[64];
    int owner, start, status = NOT_SUPPORTED;
    FILE *file = fopen(getenv("NVML_STAND_IN"), "r");
    while (file && status && fgets(line, LINE, file)) {
        line[strcspn(line, "\n")] = 0;
        if (sscanf(line, "%d %63s %n", &owner, name, &start) < 2 || owner != device) continue;
        if (strcmp(name, key) && strcmp(name, "all")) continue;
        strcpy(value, line + start);
        status = SUCCESS;
    }
    if (file) fclose(file);
    if (status || value[0] != '!') return status;
    if (!strcmp(value, "!crash")) _exit(134);
    while (!strcmp(value, "!block")) pause();
    return atoi(value + 1);
}

static int number(int device, const char *key, unsigned *out) {
    LOOK_UP(device, key);
    *out = atoi(value);
    return SUCCESS;
}

static int text(int device, const char *key, char *out, unsigned size) {
    LOOK_UP(device, key);
    snprintf(out, size, "%s", value);
    return SUCCESS;
}

/* The value is a list of "PID NUMBER" pairs. */
static unsigned pairs(char *value, u64 *numbers) {
    unsigned count = 0;
    for (char *end; numbers[count] = strtoull(value, &end, 10), end != value; value = end) count++;
    return count / 2;
}

static int processes(void *handle, const char *key, unsigned *count, Process *out) {
    u64 numbers[LINE];
    LOOK_UP(DEVICE(handle), key);
    unsigned room = *count;
    *count = pairs(value, numbers);
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) out[i] = (Process){numbers[2 * i], numbers[2 * i + 1], -1, -1};
    return SUCCESS;
}

int nvmlDeviceGetProcessUtilization(void *handle, Sample *out, unsigned *count, u64 since) {
    u64 numbers[LINE];
    struct timeval now;
    gettimeofday(&now, NULL);
    LOOK_UP(DEVICE(handle), "samples");
    unsigned room = *count;
    *count = pairs(value, numbers);
    if (!*count || since > (now.tv_sec + 1) * 1000000ULL) return NOT_FOUND;
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) out[i] = (Sample){numbers[2 * i], since + 1, numbers[2 * i + 1], 0, 0, 0};
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(void *handle, Memory *out) {
    LOOK_UP(DEVICE(handle), "memory");
    sscanf(value, "%llu %llu", &out->used, &out->total);
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(void *handle, Pci *out) { return number(DEVICE(handle), "bus", &out->bus); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **out) {
    unsigned unused;
    *out = HANDLE(index);
    return number(index, "present", &unused);
}

int nvmlDeviceGetMigDeviceHandleByIndex(void *handle, unsigned index, void **out) {
    unsigned unused;
    *out = HANDLE(100 * (DEVICE(handle) + 1) + index);
    return number(DEVICE(*out), "present", &unused) ? NOT_FOUND : SUCCESS;
}

int nvmlDeviceGetFieldValues(void *handle, int count, Field *fields) {
    struct timeval now;
    gettimeofday(&now, NULL);
    LOOK_UP(DEVICE(handle), "pcie_bytes_per_s");
    for (int i = 0; i < count; i++) {
        fields[i].status = fields[i].id == PCIE_RECEIVED ? SUCCESS : NOT_SUPPORTED, fields[i].type = TYPE_U64;
        fields[i].value = atof(value) * (now.tv_sec % 1000000 + now.tv_usec / 1e6);
    }
    return SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) { return number(DRIVER, "init", &flags); }
const char *nvmlErrorString(int status) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(DRIVER, "driver", out, size); }
int nvmlSystemGetCudaDriverVersion(unsigned *out) { return number(DRIVER, "cuda", out); }
int nvmlDeviceGetCount_v2(unsigned *out) { return number(DRIVER, "count", out); }
int nvmlDeviceGetName(void *h, char *out, unsigned size) { return text(DEVICE(h), "name", out, size); }
int nvmlDeviceGetUUID(void *h, char *out, unsigned size) { return text(DEVICE(h), "uuid", out, size); }
int nvmlDeviceGetMinorNumber(void *h, unsigned *out) { return number(DEVICE(h), "minor", out); }
int nvmlDeviceGetUtilizationRates(void *h, unsigned *out) { return number(DEVICE(h), "busy", out); }
int nvmlDeviceGetPowerUsage(void *h, unsigned *out) { return number(DEVICE(h), "milliwatts", out); }
int nvmlDeviceGetEnforcedPowerLimit(void *h, unsigned *out) { return number(DEVICE(h), "cap_milliwatts", out); }
int nvmlDeviceGetTemperature(void *h, int sensor, unsigned *out) { return number(DEVICE(h), "temperature", out); }
int nvmlDeviceGetMigMode(void *h, unsigned *now, unsigned *pending) { return number(DEVICE(h), "mig", now); }
int nvmlDeviceGetMaxMigDeviceCount(void *h, unsigned *out) { *out = 7; return SUCCESS; }
int nvmlDeviceGetGpuInstanceId(void *h, unsigned *out) { return number(DEVICE(h), "instance", out); }
int LIST(Compute, LISTS)(void *h, unsigned *n, Process *out) { return processes(h, "compute", n, out); }
int LIST(Graphics, LISTS)(void *h, unsigned *n, Process *out) { return processes(h, "graphics", n, out); }
int LIST(MPSCompute, LISTS)(void *h, unsigned *n, Process *out) { return processes(h, "mps", n, out); }
