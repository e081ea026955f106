/* Stands in for the NVIDIA driver's library, under the real Python binding.
   FAKE_GPUS lists a name and the MiB in use for each GPU: "NVIDIA H100 80GB HBM3=0;NVIDIA L4=500". */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIB (1024ULL * 1024)
typedef struct { char name[96]; unsigned long long used; } Gpu;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory;
typedef struct { unsigned pid; unsigned long long used; unsigned instances[2]; } Process;
static Gpu gpus[16];
static unsigned count;

int nvmlInitWithFlags(unsigned flags) {
    const char *text = getenv("FAKE_GPUS");
    if (!strcmp(text, "mismatch")) return 18;
    int length;
    for (count = 0; sscanf(text, "%95[^=]=%llu;%n", gpus[count].name, &gpus[count].used, &length) == 2; count++)
        text += length;
    return 0;
}
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = count; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **out) {
    *out = gpus + index;
    return strcmp(gpus[index].name, "lost") ? 0 : 15;
}
int nvmlDeviceGetName(Gpu *gpu, char *out, unsigned size) { strcpy(out, gpu->name); return 0; }
int nvmlDeviceGetUUID(Gpu *gpu, char *out, unsigned size) { sprintf(out, "GPU-%dabc-ffff", (int)(gpu - gpus)); return 0; }
int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, Memory *out) {
    *out = (Memory){out->version, 81559 * MIB, 551 * MIB, (81008 - gpu->used) * MIB, gpu->used * MIB};
    return 0;
}
/* Even GPUs are near core 0, and odd ones near core 1. */
int nvmlDeviceGetCpuAffinity(Gpu *gpu, unsigned words, unsigned long *out) { *out = 1 << (gpu - gpus) % 2; return 0; }
int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *found, Process *out) {
    *found = gpu->used > 0;
    if (*found && !out) return 7;
    if (*found) out->pid = 4242;
    return 0;
}
