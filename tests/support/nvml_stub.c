/* The part of libnvidia-ml.so.1 that Rota calls. Each nvmlInit reads the file STATE, which driver.py writes.
 * Signatures, layouts and error codes are those of nvml.h. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#ifndef LIBRARY_VERSION
#define LIBRARY_VERSION 0 /* which works with any driver */
#endif

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6, INSUFFICIENT_SIZE,
       DRIVER_NOT_LOADED = 9, FUNCTION_NOT_FOUND = 13, GPU_IS_LOST = 15, LIB_RM_VERSION_MISMATCH = 18,
       ARGUMENT_VERSION_MISMATCH = 25, CRASH = -1 /* which is only this stub's */ };

typedef unsigned long long Bytes;
typedef struct { unsigned pid; Bytes memory; unsigned gi, ci; } Process;
typedef struct { Bytes total, free, used; } Memory;
typedef struct { unsigned version; Bytes total, reserved, free, used; } Memory2;
typedef struct { char legacy_id[16]; unsigned domain, bus, device, device_id, subsystem_id; char id[32]; } Pci;

typedef struct Device {
    struct Device *card; /* of a MIG instance */
    char uuid[96], name[96];
    int error, minor, bus, utilization, slices, place, gi, ci; /* -1 where the device has no such figure */
    int persistent, nvlink, pcie_switch, socket; /* cards with the same number share that; 0 is shared with none */
    Bytes total, reserved, used; /* with unified memory, there is no total */
} Device;

static Device devices[128];
static struct { Device *device; Process process; int draws; } running[128];
static int device_count, running_count, opened, version;

#define CHECK(d) if (!opened) return UNINITIALIZED; if (d->error) return d->error
#define EACH(d) for (Device *d = devices; d < devices + device_count; d++)

int nvmlInitWithFlags(unsigned flags) {
    FILE *file = fopen(STATE ".calls", "a");
    if (file) fprintf(file, "%d\n", getpid()), fclose(file);
    while (!access(STATE ".blocked", F_OK)) usleep(10000);
    file = fopen(STATE, "r");
    char line[512];
    int error = OK, draws;
    Device *card = NULL;
    device_count = running_count = 0;
    while (fgets(line, sizeof line, file)) {
        Device d = {.gi = -1, .ci = -1, .persistent = 1};
        Process p;
        if (sscanf(line, "card %s %d %d %d %d %d %llu %llu %llu %[^\n]", d.uuid, &d.error, &d.minor, &d.bus,
                   &d.utilization, &d.slices, &d.total, &d.reserved, &d.used, d.name)) {
            *(card = &devices[device_count++]) = d;
        } else if (sscanf(line, "instance %s %d %d %d %llu %llu %[^\n]", d.uuid, &d.place, &d.gi, &d.ci, &d.total,
                          &d.used, d.name)) {
            d.card = card, d.utilization = -1;
            devices[device_count++] = d;
        } else if (sscanf(line, "links %d %d %d", &d.nvlink, &d.pcie_switch, &d.socket)) {
            card->nvlink = d.nvlink, card->pcie_switch = d.pcie_switch, card->socket = d.socket;
        } else if (sscanf(line, "persistent %d", &d.persistent)) {
            card->persistent = d.persistent;
        } else if (sscanf(line, "process %u %llu %d", &p.pid, &p.memory, &draws)) {
            running[running_count].draws = draws;
            Device *last = running[running_count].device = &devices[device_count - 1];
            p.gi = last->gi, p.ci = last->ci;
            running[running_count++].process = p;
        } else {
            sscanf(line, "driver %d %d", &version, &error);
        }
    }
    fclose(file);
    if (error == CRASH) abort();
    if (LIBRARY_VERSION && LIBRARY_VERSION != version) error = LIB_RM_VERSION_MISMATCH;
    opened = !error;
    return error;
}

int nvmlShutdown(void) { opened = 0; return OK; }
int nvmlSystemGetNVMLVersion(char *text, unsigned size) { snprintf(text, size, "13.%d.48.01", LIBRARY_VERSION); return OK; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "%d.48.01", version); return OK; }

const char *nvmlErrorString(int error) {
    return error == GPU_IS_LOST ? "GPU is lost" : error == DRIVER_NOT_LOADED ? "Driver Not Loaded" : "Unknown Error";
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 0;
    EACH(d) *count += !d->card;
    return opened ? OK : UNINITIALIZED;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **found) {
    EACH(d) if (!d->card && !index--) { CHECK(d); *found = d; return OK; }
    return INVALID_ARGUMENT;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device *card, unsigned index, Device **found) {
    CHECK(card);
    EACH(d) if (d->card == card && d->place == index) { *found = d; return OK; }
    return NOT_FOUND;
}

static int figure(Device *d, int value, unsigned *out) {
    CHECK(d);
    *out = value;
    return value < 0 ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetUUID(Device *d, char *text, unsigned size) { CHECK(d); snprintf(text, size, "%s", d->uuid); return OK; }
int nvmlDeviceGetName(Device *d, char *text, unsigned size) { CHECK(d); snprintf(text, size, "%s", d->name); return OK; }
int nvmlDeviceGetPciInfo_v3(Device *d, Pci *pci) { CHECK(d); *pci = (Pci){.bus = d->bus}; return OK; }
int nvmlDeviceGetMinorNumber(Device *d, unsigned *minor) { return figure(d, d->minor, minor); }
int nvmlDeviceGetUtilizationRates(Device *d, unsigned *rates) { return figure(d, d->utilization, rates); }
int nvmlDeviceGetMaxMigDeviceCount(Device *d, unsigned *count) { return figure(d, d->slices, count); }
int nvmlDeviceGetGpuInstanceId(Device *d, unsigned *id) { return figure(d, d->gi, id); }
int nvmlDeviceGetComputeInstanceId(Device *d, unsigned *id) { return figure(d, d->ci, id); }
int nvmlDeviceGetPersistenceMode(Device *d, unsigned *mode) { return figure(d, d->persistent, mode); }

int nvmlDeviceGetP2PStatus(Device *a, Device *b, int capability, unsigned *status) {
    return figure(a, capability != 2 || (a->nvlink && a->nvlink == b->nvlink) ? 0 : 5, status);
}

int nvmlDeviceGetTopologyCommonAncestor(Device *a, Device *b, unsigned *level) {
    return figure(a, a->pcie_switch && a->pcie_switch == b->pcie_switch ? 10 : a->socket == b->socket ? 40 : 50, level);
}

int nvmlDeviceGetMigMode(Device *d, unsigned *current, unsigned *pending) {
    *pending = 0;
    return figure(d, d->slices ? 1 : -1, current);
}

int nvmlDeviceGetMemoryInfo(Device *d, Memory *memory) {
    CHECK(d);
    if (!d->total) return NOT_SUPPORTED;
    *memory = (Memory){d->total, d->total - d->reserved - d->used, d->reserved + d->used};
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(Device *d, Memory2 *memory) {
    if (version < 510) return FUNCTION_NOT_FOUND;
    CHECK(d);
    if (memory->version != (sizeof *memory | 2 << 24)) return ARGUMENT_VERSION_MISMATCH;
    if (!d->total) return NOT_SUPPORTED;
    *memory = (Memory2){memory->version, d->total, d->reserved, d->total - d->reserved - d->used, d->used};
    return OK;
}

static int list(Device *d, int drawing, unsigned *count, Process *processes) {
    CHECK(d);
    if (d->slices && geteuid()) return NO_PERMISSION;
    unsigned room = *count;
    *count = 0;
    for (int i = 0; i < running_count; i++)
        if ((running[i].device == d || running[i].device->card == d) && running[i].draws >= drawing && ++*count <= room)
            processes[*count - 1] = running[i].process;
    return *count > room ? INSUFFICIENT_SIZE : OK;
}

int nvmlDeviceGetComputeRunningProcesses_v2(Device *d, unsigned *count, Process *found) { return list(d, 0, count, found); }
int nvmlDeviceGetGraphicsRunningProcesses_v2(Device *d, unsigned *count, Process *found) { return list(d, 1, count, found); }

int nvmlDeviceGetGraphicsRunningProcesses_v3(Device *d, unsigned *count, Process *processes) {
    return version < 510 ? FUNCTION_NOT_FOUND : list(d, 1, count, processes);
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device *d, unsigned *count, Process *processes) {
    return version < 510 ? FUNCTION_NOT_FOUND : nvmlDeviceGetComputeRunningProcesses_v2(d, count, processes);
}
