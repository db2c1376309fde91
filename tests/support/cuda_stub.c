/* The part of libcuda.so.1 that `rota doctor --test` calls. Signatures and error codes are those of cuda.h.
 *
 * CUDA_STUB_CARDS lists the cards in PCI order, each as MINOR:UUID. Like the real library, it passes over a card whose
 * device file it may not open, and then applies CUDA_VISIBLE_DEVICES. CUDA_STUB_FAULT names what is broken, and cuInit
 * waits while the file CUDA_STUB_BLOCKED exists. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_CONTEXT = 201, SYSTEM_DRIVER_MISMATCH = 803 };

static char cards[16][48];
static int count;
static void *context;

static const char *variable(const char *name) { return getenv(name) ? getenv(name) : ""; }
static int broken(const char *part) { return !strcmp(variable("CUDA_STUB_FAULT"), part); }

static int is_visible(int place, const char *uuid) {
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");
    if (!mask || broken("mask")) return 1;
    for (char *rest = strdup(mask), *name; (name = strsep(&rest, ",")) && *name;)
        if (*name == 'G' ? !strcmp(name, uuid) : atoi(name) == place) return 1;
    return 0;
}

int cuInit(unsigned flags) {
    while (!access(variable("CUDA_STUB_BLOCKED"), F_OK)) usleep(50000);
    if (broken("init")) return SYSTEM_DRIVER_MISMATCH;
    int minor, length, place = 0;
    char path[32];
    for (const char *rest = variable("CUDA_STUB_CARDS"); sscanf(rest, "%d:%47s%n", &minor, cards[count], &length) == 2;
         rest += length) {
        snprintf(path, sizeof path, "/dev/nvidia%d", minor);
        int allowed = open(path, O_RDWR) >= 0 || errno == ENXIO || broken("devices") || broken("mask");
        if (allowed && is_visible(place++, cards[count])) count++;
    }
    return count ? OK : NO_DEVICE;
}

int cuDriverGetVersion(int *version) { return *version = 13010, OK; }
int cuDeviceGetCount(int *found) { return *found = count, count ? OK : NOT_INITIALIZED; }
int cuDeviceGet(int *device, int place) { return *device = place, OK; }
int cuDevicePrimaryCtxRetain(void **made, int device) { return *made = cards[device], OK; }
int cuCtxSetCurrent(void *given) { return context = given, OK; }
int cuMemAlloc_v2(void **address, size_t size) { return *address = calloc(1, size), context ? OK : INVALID_CONTEXT; }
int cuMemsetD8_v2(void *at, unsigned char byte, size_t size) { return memset(at, byte, size - broken("memory")), OK; }
int cuMemcpyDtoH_v2(void *host, void *address, size_t size) { return memcpy(host, address, size), OK; }

int cuDeviceGetUuid_v2(unsigned char *bytes, int device) {
    const char *text = cards[device] + strlen("GPU-");
    for (int at = 0; at < 16; at++, text += 2) sscanf(text += *text == '-', "%2hhx", bytes + at);
    return OK;
}

int cuGetErrorName(int code, const char **name) {
    return *name = code == SYSTEM_DRIVER_MISMATCH ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : "CUDA_ERROR_UNKNOWN", OK;
}
